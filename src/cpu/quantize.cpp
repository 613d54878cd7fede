#include <algorithm>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quantize_row.hpp"

namespace falchion::detail::cpu {
namespace {

/// Calls visit(row, values) for every row, with room for one row of FP32.
template <class Visit>
void for_each_row(const Rows& rows, const Visit& visit) {
  parallel_for(rows.count, rows.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(rows.width);
    for (int64_t row = begin; row < end; ++row) visit(row, std::span(values));
  });
}

/// The largest magnitude in each of a row's blocks, row after row.
template <int Block>
std::vector<uint32_t> peaks_of(const Rows& dense) {
  if (dense.width == 0) return {};
  const int64_t blocks = blocks_along(dense.width, Block);
  std::vector<uint32_t> peaks(dense.count * blocks);
  for_each_row(dense, [&](int64_t row, std::span<float> values) {
    load_row(dense, row, values.data());
    for_each_block<Block>(values,
                          [&](int64_t block, auto members) { peaks[row * blocks + block] = peak_bits(members); });
  });
  return peaks;
}

/// For blocks of several rows, but not of all.
template <Format F>
void store_shared_scales(const QuantizeParams& params) {
  constexpr int kRows = info_of(F).block_rows;
  const QuantizedRows& q = params.quantized;
  const std::vector<uint32_t> peaks = peaks_of<info_of(F).block>(params.dense);
  for (int64_t first = 0, rows = 0; first < params.dense.count; first += rows) {
    rows = lesser(q.matrix_rows - first % q.matrix_rows, kRows);
    for (int64_t block = 0; block < q.blocks; ++block) {
      uint32_t peak = 0;
      for (int64_t row = first; row < first + rows; ++row) peak = greater(peak, peaks[row * q.blocks + block]);
      scale_at<F>(q, q.scales<F>(first), block) = choose_scale<F>(peak, params.rounding, 1).stored;
    }
  }
}

template <Format F>
void quantize_to(const QuantizeProblem& problem) {
  const QuantizeParams& params = problem.params;
  const QuantizedRows& q = params.quantized;
  if (problem.find_tensor_scale) {
    const std::vector<uint32_t> peaks = peaks_of<FormatInfo::kWhole>(params.dense);
    *reinterpret_cast<float*>(params.tensor_scale()) = tensor_scale<F>(peaks.empty() ? 0 : std::ranges::max(peaks));
  }
  if (params.dense.width == 0 && !info_of(F).one_scale_per_row()) return;
  if constexpr (info_of(F).block_rows > 1) store_shared_scales<F>(params);

  for_each_row(params.dense, [&](int64_t row, std::span<float> values) {
    load_row(params.dense, row, values.data());
    if constexpr (info_of(F).block_rows == 1) {
      quantize_row<F>(q, row, values, params.rounding);
    } else {
      store_codes<F>(q, row, values, [&, scales = q.scales<F>(row)](int64_t block, auto /*members*/) {
        return BlockScale<F>::dividing_by(scale_at<F>(q, scales, block));
      });
    }
  });
}

template <Format F>
void dequantize_from(const QuantizeParams& params) {
  using Element = FormatTraits<F>::Element;
  const QuantizedRows& q = params.quantized;
  for_each_row(params.dense, [&](int64_t row, std::span<float> values) {
    decode_bytes<Element>(q.data, row, values.data());
    const uint8_t* const scales = q.scales<F>(row);
    const float global_scale = q.global_scale_at(row);
    for_each_block<info_of(F).block>(values, [&](int64_t block, std::span<float> members) {
      const float scale = scale_value<F>(scales + q.scale_offset(block), q.scale.dtype);
      const Dequantizer<Element> dequantized(scale, global_scale, params.dense.dtype);
      for (float& value : members) value = dequantized(value);
    });
    store_row(params.dense, row, values.data());
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem) {
  const QuantizedRows& q = problem.params.quantized;
  if (is_integer_format(q.format)) return quantize_integers(problem.params);
  std::fill_n(q.scale.data, q.bytes_to_clear(), 0);
  with_format(q.format, [&]<Format F>() { quantize_to<F>(problem); });
}

void dequantize(const QuantizeParams& params) {
  if (params.dense.width == 0) return;
  if (is_integer_format(params.quantized.format)) return dequantize_integers(params);
  with_format(params.quantized.format, [&]<Format F>() { dequantize_from<F>(params); });
}

}  // namespace falchion::detail::cpu
