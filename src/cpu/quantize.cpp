#include <algorithm>
#include <span>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"
#include "falchion/common/block_scale.hpp"

namespace falchion::detail::cpu {
namespace {

uint32_t peak_bits(std::span<const float> values) {
  uint32_t peak = 0;
  for (const float value : values) peak = greater(peak, magnitude_bits(value));
  return peak;
}

/// Calls visit(row, values) for every row, with room for one row of FP32.
template <class Visit>
void for_each_row(const Rows& rows, const Visit& visit) {
  if (rows.width == 0) return;
  parallel_for(rows.count, rows.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(rows.width);
    for (int64_t row = begin; row < end; ++row) visit(row, std::span(values));
  });
}

uint32_t tensor_peak_bits(const Rows& dense) {
  std::vector<uint32_t> peaks(dense.width == 0 ? 0 : dense.count);
  for_each_row(dense, [&](int64_t row, std::span<float> values) {
    load_row(dense, row, values.data());
    peaks[row] = peak_bits(values);
  });
  return peaks.empty() ? 0 : std::ranges::max(peaks);
}

template <Format F>
void quantize_row(const QuantizeParams& params, int64_t row, std::span<float> values) {
  using Traits = FormatTraits<F>;
  const QuantizedRows& q = params.quantized;
  load_row(params.dense, row, values.data());
  for (int64_t block = 0; block < q.blocks; ++block) {
    const auto members = values.subspan(block * Traits::kBlock).template first<Traits::kBlock>();
    const BlockScale scale = choose_scale<F>(peak_bits(members), params.rounding, q.global_scale_at(row));
    q.scale_at(row, block) = scale.code;
    for (float& value : members) value *= scale.multiplier;
  }
  for_each_element<uint8_t>(q.data, row, [scaled = values.data()](int64_t i, uint8_t& byte) {
    const auto code = [&](int64_t column) { return Traits::Element::saturate(scaled[column]).bits(); };
    byte = Traits::kPerByte == 2 ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem) {
  const QuantizeParams& params = problem.params;
  const QuantizedRows& q = params.quantized;
  std::fill_n(q.scale.data, q.bytes_to_clear(), 0);
  with_format(q.format, [&]<Format F>() {
    if constexpr (info_of(F).has_global_scale) {
      if (problem.find_global_scale) {
        *reinterpret_cast<float*>(q.global_scale.data) = default_global_scale<F>(tensor_peak_bits(params.dense));
      }
    }
    for_each_row(params.dense, [&](int64_t row, std::span<float> values) { quantize_row<F>(params, row, values); });
  });
}

void dequantize(const QuantizeParams& params) {
  with_format(params.quantized.format, [&]<Format F>() {
    for_each_row(params.dense, [&](int64_t row, std::span<float> values) {
      decode_row<F>(params.quantized, row, values.data());
      const float global_scale = params.quantized.global_scale_at(row);
      for (float& value : values) value *= global_scale;
      store_row(params.dense, row, values.data());
    });
  });
}

}  // namespace falchion::detail::cpu
