// The choice and use of scales. CPU and GPU both call these, and every step is one IEEE operation, so their bytes
// agree. The order of operations is torchao's, and DeepSeek-V3's for FP32 scales: another order rounds differently.
#pragma once

#include "falchion/common/format.hpp"

namespace falchion::detail {

template <Format F>
struct BlockScale {
  FormatTraits<F>::Scale stored;
  float multiplier;

  FALCHION_HOST_DEVICE static BlockScale dividing_by(float scale) { return {scale, 1.0F / scale}; }

  /// One of the block's values, in the element's range. FP32 scales divide, and the others multiply.
  FALCHION_HOST_DEVICE float operator()(float value) const {
    constexpr bool kDivides = kSame<decltype(stored), float>;
#ifdef __CUDA_ARCH__
    // With a correctly rounded reciprocal, one correction by the remainder gives the correctly rounded quotient.
    const float product = __fmul_rn(value, multiplier);
    if constexpr (kDivides) return fmaf(-fmaf(product, stored, -value), multiplier, product);
    return product;
#else
    if constexpr (kDivides) return value / stored;
    return value * multiplier;
#endif
  }
};

/// `peak_bits` is the largest of the block's magnitude_bits().
template <Format F>
FALCHION_HOST_DEVICE BlockScale<F> choose_scale(uint32_t peak_bits, Rounding rounding, float global_scale) {
  using Element = FormatTraits<F>::Element;
  using Scale = FormatTraits<F>::Scale;
  constexpr float kTop = float(Element::largest());

  if constexpr (FormatTraits<F>::kMx) {
    // The rules differ in the mantissa from which the exponent goes up by one: add what carries from there.
    uint32_t carry = 0;
    if (rounding == Rounding::kUp) carry = 0x7FFFFF - (bits_of(kTop) & 0x7FFFFF);
    if (rounding == Rounding::kEven) carry = 1U << (22 - Element::kMantissaBits);
    const int code = greater(int((peak_bits + carry) >> 23) - int(bits_of(kTop) >> 23) + Scale::kBias, 0);
    const bool finite = peak_bits < kInfinityBits;
    return {Scale::from_bits(finite ? code : 255), float_of(finite ? (2 * Scale::kBias - code) << 23 : kNanBits)};
  } else if constexpr (kSame<Scale, float>) {
    constexpr float kSmallestPeak = 1e-4F;
    const float scale = greater(float_of(peak_bits), kSmallestPeak) / kTop;
    return BlockScale<F>::dividing_by(peak_bits < kInfinityBits ? scale : float_of(kNanBits));
  } else {
    constexpr float kSmallestNormal = power_of_two(1 - Scale::kBias);
    constexpr float kLargestFloat = float_of(kInfinityBits - 1);
    const Scale scale = Scale::saturate(greater(float_of(peak_bits) / kTop / global_scale, kSmallestNormal));
    return {scale, lesser(1.0F / global_scale / float(scale), kLargestFloat)};
  }
}

/// The one FP32 number that a tensor's largest magnitude sets: its global scale, or else its only scale.
template <Format F>
FALCHION_HOST_DEVICE float tensor_scale(uint32_t peak_bits) {
  using Traits = FormatTraits<F>;
  if constexpr (info_of(F).has_global_scale) {
    // It puts that magnitude at the top of the element's and the block scale's range.
    constexpr float kRange = float(Traits::Element::largest()) * float(Traits::Scale::largest());
    constexpr float kSmallest = power_of_two(-120);  // keeps every block's multiplier finite
    return peak_bits == 0 ? 1.0F : greater(float_of(peak_bits) / kRange, kSmallest);
  } else {
    return float(choose_scale<F>(peak_bits, {}, 1).stored);
  }
}

/// The values under one block's scale, on their way to a dense type.
///
/// Quantizing may round a number up past that type's largest, as MXFP4 makes 65536 of FP16's 65504. So a product of
/// finite numbers saturates, and only a stored infinity gives infinity.
template <class Element>
class Dequantizer {
 public:
  FALCHION_HOST_DEVICE Dequantizer(float scale, float global_scale, DType dense)
      : scale_(scale),
        global_scale_(global_scale),
        limit_(is_finite(scale) && is_finite(global_scale) ? largest_of(dense) : float_of(kInfinityBits)) {}

  FALCHION_HOST_DEVICE float operator()(float element) const {
    const float value = element * scale_ * global_scale_;
    const bool saturates = float_of(magnitude_bits(value)) > limit_ && (!Element::kHasInfinity || is_finite(element));
    return saturates ? float_of(bits_of(limit_) | (bits_of(value) & 0x80000000)) : value;
  }

 private:
  FALCHION_HOST_DEVICE static bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

  FALCHION_HOST_DEVICE static float largest_of(DType dense) {
    if (dense == DType::kFloat16) return float(Float16::largest());
    return dense == DType::kBFloat16 ? float(BFloat16::largest()) : float_of(kInfinityBits - 1);
  }

  float scale_;
  float global_scale_;
  float limit_;
};

}  // namespace falchion::detail
