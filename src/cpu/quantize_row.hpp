// Rows of FP32 to codes and scales.
#pragma once

#include <span>

#include "common/formats/block_scale.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {

inline uint32_t peak_bits(std::span<const float> values) {
  uint32_t peak = 0;
  for (const float value : values) peak = greater(peak, magnitude_bits(value));
  return peak;
}

/// Calls visit(block, its values). Whole blocks have a size that the compiler knows.
template <size_t Block, class Visit>
void for_each_block(std::span<float> row, const Visit& visit) {
  if constexpr (Block == FormatInfo::kWhole) {
    visit(0, row);
  } else {
    const size_t whole = row.size() / Block;
    for (size_t block = 0; block < whole; ++block) visit(int64_t(block), row.subspan(block * Block, Block));
    if (row.size() % Block != 0) visit(int64_t(whole), row.subspan(whole * Block));
  }
}

/// Writes a row's codes, under the scales that choose(block, its values) returns. It spoils `values`.
template <Format F, class Choose>
void store_codes(const QuantizedRows& q, int64_t row, std::span<float> values, const Choose& choose) {
  using Traits = FormatTraits<F>;
  for_each_block<Traits::kBlock>(values, [&](int64_t block, std::span<float> members) {
    const BlockScale<F> scale = choose(block, members);
    for (float& value : members) value = scale(value);
  });
  for_each_element<uint8_t>(q.data, row, [scaled = values.data()](int64_t i, uint8_t& byte) {
    const auto code = [&](int64_t column) { return Traits::Element::saturate(scaled[column]).bits(); };
    byte = Traits::kPerByte == 2 ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
  });
}

template <Format F>
FormatTraits<F>::Scale& scale_at(const QuantizedRows& q, uint8_t* scales, int64_t block) {
  return *reinterpret_cast<FormatTraits<F>::Scale*>(scales + q.scale_offset(block));
}

/// For a format whose scales are local to a row. It spoils `values`.
template <Format F>
void quantize_row(const QuantizedRows& q, int64_t row, std::span<float> values, Rounding rounding) {
  uint8_t* const scales = q.scales<F>(row);
  const float global_scale = q.global_scale_at(row);
  store_codes<F>(q, row, values, [&](int64_t block, std::span<const float> members) {
    const BlockScale<F> scale = choose_scale<F>(peak_bits(members), rounding, global_scale);
    scale_at<F>(q, scales, block) = scale.stored;
    return scale;
  });
}

}  // namespace falchion::detail::cpu
