// The arithmetic of integer formats. CPU and GPU both call these, and every step is one IEEE operation, so their bytes
// agree. Scales and zero points are chosen as GPTQ and compressed-tensors choose them, from a block's extremes.
#pragma once

#include "common/formats/block_scale.hpp"
#include "common/formats/rows.hpp"

namespace falchion::detail {

/// The nearest number of a floating-point type.
FALCHION_HOST_DEVICE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat16) return float(Float16(value));
  return dtype == DType::kBFloat16 ? float(BFloat16(value)) : value;
}

/// The magnitude_bits() of a block's most negative and most positive values. Zero counts as one of them.
struct Extremes {
  uint32_t below = 0;
  uint32_t above = 0;

  FALCHION_HOST_DEVICE void add(float value) {
    const bool negative = bits_of(value) >> 31 != 0;
    below = greater(below, negative ? magnitude_bits(value) : 0);
    above = greater(above, negative ? 0 : magnitude_bits(value));
  }
};

/// The scale and zero point of one block.
struct IntegerBlock {
  float scale;
  int zero_point;

  /// The codes span the extremes, or without zero points the larger of them on both sides. The scale is exact in the
  /// type of q's, and NaN for a block that is not finite.
  template <Format F>
  FALCHION_HOST_DEVICE static IntegerBlock choose(Extremes extremes, const QuantizedRows& q) {
    constexpr FormatInfo kInfo = info_of(F);
    const uint32_t peak = greater(extremes.below, extremes.above);
    if (peak >= kInfinityBits) return {float_of(kNanBits), kInfo.symmetric_zero_point()};
    const bool symmetric = q.zero_point.data == nullptr;
    const float below = float_of(symmetric ? peak : extremes.below);
    const float above = float_of(symmetric ? peak : extremes.above);
    // Halves, because the whole range may overflow.
    const float step = (0.5F * below + 0.5F * above) / (0.5F * kInfo.largest_code());
    const bool half = q.scale.dtype == DType::kFloat16;
    const float scale =
        rounded_to(q.scale.dtype, half ? lesser(greater(step, power_of_two(-24)), float(Float16::largest()))
                                       : greater(step, power_of_two(-126)));
    const int zero_point = symmetric ? kInfo.symmetric_zero_point() : IntegerBlock{scale, 0}.code_of<F>(below);
    // The outermost code may lie half a step past an extreme, and products do not saturate at the end of BF16's range.
    const float limit = float(BFloat16::largest()) / float(greater(zero_point, kInfo.largest_code() - zero_point));
    return {scale < limit ? scale : rounded_to(q.scale.dtype, limit * (1 - power_of_two(-7))), zero_point};
  }

  template <Format F>
  FALCHION_HOST_DEVICE static IntegerBlock load(const QuantizedRows& q, int64_t row, int64_t block) {
    const Rows& zeros = q.zero_point;
    return {scale_value<F>(q.scale.row(row) + q.scale_offset(block), q.scale.dtype),
            zeros.data ? zeros.row(row)[block * zeros.column_stride] : info_of(F).symmetric_zero_point()};
  }

  FALCHION_HOST_DEVICE void store(const QuantizedRows& q, int64_t row, int64_t block) const {
    uint8_t* const place = q.scale.row(row) + q.scale_offset(block);
    if (q.scale.dtype == DType::kFloat32) *reinterpret_cast<float*>(place) = scale;
    if (q.scale.dtype == DType::kFloat16) *reinterpret_cast<Float16*>(place) = Float16(scale);
    if (q.scale.dtype == DType::kBFloat16) *reinterpret_cast<BFloat16*>(place) = BFloat16(scale);
    if (q.zero_point.data) q.zero_point.row(row)[block * q.zero_point.column_stride] = uint8_t(zero_point);
  }

  /// The nearest code, with ties to an even distance from the zero point. Under a scale of NaN it is 0.
  template <Format F>
  [[nodiscard]] FALCHION_HOST_DEVICE int code_of(float value) const {
    constexpr float kAnchor = 0x1.8p23F;  // whose last place is worth 1, so that the adder does the rounding
    const float steps =
        lesser(greater(float(-zero_point), value / scale), float(info_of(F).largest_code() - zero_point));
    return int(bits_of(steps + kAnchor) - bits_of(kAnchor)) + zero_point;
  }
};

/// The values of one block's codes, short of their rounding to `dense`, whose range they keep to as other formats' do.
class IntegerValues {
  struct Element {
    static constexpr bool kHasInfinity = false;
  };

 public:
  FALCHION_HOST_DEVICE IntegerValues(IntegerBlock block, DType dense)
      : scaled_(block.scale, 1, dense), zero_point_(block.zero_point) {}

  FALCHION_HOST_DEVICE float operator()(uint32_t code) const { return scaled_(float(int(code) - zero_point_)); }

 private:
  Dequantizer<Element> scaled_;
  int zero_point_;
};

}  // namespace falchion::detail
