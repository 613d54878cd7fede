// Each thread decodes a narrow panel of b's rows, and takes dot products with a slab of a's.
#include <bit>
#include <cstring>
#include <vector>

#include "cpu/activate.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/operand_rows.hpp"
#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr int kPanelRows = 16;
constexpr int kSlabRows = 384;
// 3 by 4 sums, 3 rows of a and one of b fill AVX2's sixteen registers.
constexpr int kDotSlabRows = 3;
constexpr int kDotPanelRows = 4;

/// A row-major matrix of zeros.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t width) : width_(width), values_(rows * width) {}
  T* operator[](int64_t row) { return values_.data() + row * width_; }
  [[nodiscard]] int64_t width() const { return width_; }

 private:
  int64_t width_;
  std::vector<T> values_;
};

/// sums[i + t][column + r] = slab[i + t] . panel[j + r]. Each sum's order is the same for every `Rows`.
template <int Rows, class T>
void dot_products(Matrix<T>& slab, int i, Matrix<T>& panel, int j, int64_t depth, Matrix<Word>& sums, int64_t column) {
  Vector<T> lanes[Rows][kDotPanelRows] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    Vector<T> a[Rows];
    FALCHION_UNROLL
    for (int t = 0; t < Rows; ++t) std::memcpy(&a[t], slab[i + t] + k, sizeof(Vector<T>));
    FALCHION_UNROLL
    for (int r = 0; r < kDotPanelRows; ++r) {
      Vector<T> b;
      std::memcpy(&b, panel[j + r] + k, sizeof(b));
      FALCHION_UNROLL
      for (int t = 0; t < Rows; ++t) lanes[t][r] += a[t] * b;
    }
  }
  FALCHION_UNROLL
  for (int t = 0; t < Rows; ++t) {
    FALCHION_UNROLL
    for (int r = 0; r < kDotPanelRows; ++r) {
      const Vector<T> v = lanes[t][r];
      sums[i + t][column + r] = std::bit_cast<Word>(((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])));
    }
  }
}

/// For the slab's rows from `top` up to `bottom`.
template <class T>
void multiply_slab(Matrix<T>& slab, int top, int bottom, const OperandMatrix& b, Matrix<Word>& sums) {
  const int64_t n = b.operand().rows;
  const int64_t depth = b.operand().columns;
  parallel_for(ceil_div(n, kPanelRows), kPanelRows * depth, [&](int64_t begin, int64_t end) {
    Matrix<T> panel(kPanelRows, slab.width());
    for (int64_t first = begin * kPanelRows; first < end * kPanelRows; first += kPanelRows) {
      decode_rows(b, int(first), int(lesser(n - first, kPanelRows)), panel[0], panel.width());
      for (int i = top; i < bottom;) {
        const bool full = i + kDotSlabRows <= bottom;
        for (int j = 0; j < kPanelRows; j += kDotPanelRows) {
          if (full) dot_products<kDotSlabRows>(slab, i, panel, j, depth, sums, first + j);
          if (!full) dot_products<1>(slab, i, panel, j, depth, sums, first + j);
        }
        i += full ? kDotSlabRows : 1;
      }
    }
  });
}

/// A product that is not grouped is one group of all its rows.
int end_of_group(const GemmProblem& problem, int64_t group) {
  return problem.groups ? problem.groups->ends[group * problem.groups->stride] : int(problem.m());
}

template <class T>
void gemm_in(const GemmProblem& problem) {
  const int64_t most_rows = round_up(lesser(problem.m(), kSlabRows), 2);
  Matrix<T> slab(most_rows, problem.a.packed_layout().steps() * kStepColumns);
  Matrix<Word> sums(most_rows, round_up(problem.n(), kPanelRows));
  EpilogueInterpreter epilogue(problem);
  const int m = end_of_group(problem, problem.b.matrices - 1);
  for (int64_t batch = 0; batch < problem.batches(); ++batch) {
    const OperandMatrix a(problem.a, batch);
    int64_t group = 0;
    for (int first = 0; first < m; first += kSlabRows) {
      const int rows = lesser(m - first, kSlabRows);
      parallel_for(ceil_div(rows, 2), 2 * problem.k(), [&](int64_t begin, int64_t end) {
        decode_rows(a, int(first + 2 * begin), int(lesser(2 * end, rows) - 2 * begin), slab[2 * begin], slab.width());
      });
      for (int top = 0; top < rows;) {
        while (end_of_group(problem, group) <= first + top) ++group;
        const int bottom = lesser(end_of_group(problem, group) - first, rows);
        const OperandMatrix b(problem.b, problem.groups ? group : batch);
        multiply_slab(slab, top, bottom, b, sums);
        activate(problem, a, b, {sums[top], sums.width(), bottom - top, first + top, group});
        top = bottom;
      }
      epilogue.take(batch * problem.m() + first, rows, sums[0], sums.width());
    }
  }
  epilogue.finish();
}

}  // namespace

void gemm(const GemmProblem& problem) {
  if (problem.groups) check_offsets(Check("grouped_gemm"), *problem.groups);
  if (problem.accumulator == DType::kInt32) return gemm_in<uint32_t>(problem);
  gemm_in<float>(problem);
}

}  // namespace falchion::detail::cpu
