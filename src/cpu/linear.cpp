// Each thread decodes a narrow panel of weight rows to FP32, and takes dot products with a batch of tokens.
#include <cstring>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr int kPanelRows = 16;
constexpr int kBatchTokens = 384;
// 4 by 3 sums, 3 tokens and a weight fill AVX2's sixteen registers.
constexpr int kDotRows = 4;
constexpr int kDotTokens = 3;
constexpr int kLanes = 8;

using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

/// A row-major FP32 matrix of zeros.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t width) : width_(width), values_(rows * width) {}
  float* operator[](int64_t row) { return values_.data() + row * width_; }

 private:
  int64_t width_;
  std::vector<float> values_;
};

/// Two rows that share lanes in the packed layout, from `row` on, as decode_row() would give them.
template <Format F>
void decode_packed_rows(const PackParams& weight, int64_t row, float* first, float* second) {
  using Traits = FormatTraits<F>;
  constexpr int kRegisterBytes = 2 / Traits::kPerByte;
  const int first_lane = int(row % kGroupRows) / 2 * 4;
  for (int64_t step = 0; step < weight.layout.steps(); ++step) {
    const uint8_t* const unit = weight.packed + weight.layout.unit_offset(row / kGroupRows, step);
    uint32_t words[4 * kStepSlices * kRegisterBytes];
    for (int lane = 0; lane < 4; ++lane) {
      const auto codes = LaneCodes<F>::load(unit, first_lane + lane);
      std::memcpy(words + lane * kStepSlices * kRegisterBytes, &codes, sizeof(codes));
    }
    if constexpr (Traits::kPerByte == 2) {
#pragma omp simd
      for (int i = 0; i < 4 * kStepSlices; ++i) words[i] = ScatteredFp4::gather(words[i]);
    }

    const auto& registers = reinterpret_cast<const uint8_t (&)[4][kStepColumns / 8][2][kRegisterBytes]>(words);
    const auto scales = LaneScales<F>::load(unit, first_lane);
    for (int half = 0; half < 2; ++half) {
      float* const values = (half == 0 ? first : second) + step * kStepColumns;
      for (int octet = 0; octet < kStepColumns / 8; ++octet) {
        // The sign of an E4M3 scale is already in the codes.
        const uint8_t code = scales.get(half, 8 * octet / Traits::kBlock) & (Traits::kMx ? 0xFF : 0x7F);
        const auto element = [&](int column) {
          const uint8_t byte = registers[column / 2][octet][half][column % 2 / Traits::kPerByte];
          return kByteValues<typename Traits::Element>[byte][column % Traits::kPerByte];
        };
        const Vector scaled =
            Vector{element(0), element(1), element(2), element(3), element(4), element(5), element(6), element(7)} *
            kByteValues<typename Traits::Scale>[code][0];
        std::memcpy(values + 8 * octet, &scaled, sizeof(scaled));
      }
    }
  }
}

template <Format F>
void decode_panel(const LinearProblem& problem, int64_t first_row, Matrix& panel) {
  const int64_t rows = lesser(problem.out.width - first_row, kPanelRows);
  if (problem.is_packed) {
    for (int i = 0; i < rows; i += 2) decode_packed_rows<F>(problem.weight, first_row + i, panel[i], panel[i + 1]);
  } else {
    for (int i = 0; i < rows; ++i) decode_row<F>(problem.weight.plain, first_row + i, panel[i]);
  }
}

/// sums[token + t][column + r] = x[token + t] . panel[row + r]. Each sum's order is the same for every `Tokens`.
template <int Tokens>
void dot_products(Matrix& x, int64_t token, Matrix& panel, int row, int64_t depth, Matrix& sums, int64_t column) {
  Vector lanes[Tokens][kDotRows] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    Vector tokens[Tokens];
    FALCHION_UNROLL
    for (int t = 0; t < Tokens; ++t) std::memcpy(&tokens[t], x[token + t] + k, sizeof(Vector));
    FALCHION_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      Vector weights;
      std::memcpy(&weights, panel[row + r] + k, sizeof(Vector));
      FALCHION_UNROLL
      for (int t = 0; t < Tokens; ++t) lanes[t][r] += tokens[t] * weights;
    }
  }
  FALCHION_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    FALCHION_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const Vector v = lanes[t][r];
      sums[token + t][column + r] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
  }
}

template <Format F>
void multiply_batch(const LinearProblem& problem, Matrix& x, int64_t tokens, Matrix& sums) {
  const int64_t depth = problem.x.width;
  parallel_for(ceil_div(problem.out.width, kPanelRows), kPanelRows * depth, [&](int64_t begin, int64_t end) {
    Matrix panel(kPanelRows, problem.weight.layout.steps() * kStepColumns);
    for (int64_t first_row = begin * kPanelRows; first_row < end * kPanelRows; first_row += kPanelRows) {
      decode_panel<F>(problem, first_row, panel);
      for (int64_t token = 0; token < tokens;) {
        const bool full = token + kDotTokens <= tokens;
        for (int row = 0; row < kPanelRows; row += kDotRows) {
          if (full) dot_products<kDotTokens>(x, token, panel, row, depth, sums, first_row + row);
          if (!full) dot_products<1>(x, token, panel, row, depth, sums, first_row + row);
        }
        token += full ? kDotTokens : 1;
      }
    }
  });
}

}  // namespace

void linear(const LinearProblem& problem) {
  const int64_t m = problem.out.count;
  const int64_t n = problem.out.width;
  if (m * n == 0) return;
  std::vector<float> scale(n, 1.0F);
  std::vector<float> bias(n);
  for (int64_t row = 0; row < n && problem.global_scale.data; ++row) load_row(problem.global_scale, row, &scale[row]);
  if (problem.bias.data) load_row(problem.bias, 0, bias.data());

  Matrix x(lesser(m, kBatchTokens), problem.x.width);
  Matrix sums(lesser(m, kBatchTokens), round_up(n, kPanelRows));
  for (int64_t first = 0; first < m; first += kBatchTokens) {
    const int64_t tokens = lesser(m - first, kBatchTokens);
    parallel_for(tokens, problem.x.width, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) load_row(problem.x, first + token, x[token]);
    });
    with_format(problem.weight.layout.format,
                [&]<Format F>(std::integral_constant<Format, F>) { multiply_batch<F>(problem, x, tokens, sums); });
    parallel_for(tokens, n, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* const values = sums[token];
        for (int64_t i = 0; i < n; ++i) values[i] = values[i] * scale[i] + bias[i];
        store_row(problem.out, first + token, values);
      }
    });
  }
}

}  // namespace falchion::detail::cpu
