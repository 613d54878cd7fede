// The choice of scales. CPU and GPU both call these, and every step is one IEEE operation, so their bytes agree.
// The order of operations is torchao's: another order rounds differently.
#pragma once

#include "falchion/common/format.hpp"

namespace falchion::detail {

struct BlockScale {
  uint8_t code;      ///< what is stored
  float multiplier;  ///< takes the block's values into the element's range
};

/// The global scale that puts a tensor's largest magnitude at the top of the element's and the block scale's range.
template <Format F>
FALCHION_HOST_DEVICE float default_global_scale(uint32_t peak_bits) {
  using Traits = FormatTraits<F>;
  constexpr float kRange = float(Traits::Element::largest()) * float(Traits::Scale::largest());
  constexpr float kSmallest = power_of_two(-120);  // keeps every block's multiplier finite
  return peak_bits == 0 ? 1.0F : greater(float_of(peak_bits) / kRange, kSmallest);
}

/// `peak_bits` is the largest of the block's magnitude_bits().
template <Format F>
FALCHION_HOST_DEVICE BlockScale choose_scale(uint32_t peak_bits, Rounding rounding, float global_scale) {
  using Element = FormatTraits<F>::Element;
  using Scale = FormatTraits<F>::Scale;
  constexpr float kTop = float(Element::largest());

  if constexpr (FormatTraits<F>::kMx) {
    if (peak_bits >= kInfinityBits) return {255, float_of(kNanBits)};
    // The rules differ in the mantissa from which the exponent goes up by one: add what carries from there.
    uint32_t carry = 0;
    if (rounding == Rounding::kUp) carry = 0x7FFFFF - (bits_of(kTop) & 0x7FFFFF);
    if (rounding == Rounding::kEven) carry = 1U << (22 - Element::kMantissaBits);
    const int exponent = greater(int((peak_bits + carry) >> 23) - int(bits_of(kTop) >> 23), -Scale::kBias);
    return {uint8_t(exponent + Scale::kBias), power_of_two(-exponent)};
  } else {
    constexpr float kSmallestNormal = power_of_two(1 - Scale::kBias);
    constexpr float kLargestFloat = float_of(kInfinityBits - 1);
    const Scale scale = Scale::saturate(greater(float_of(peak_bits) / kTop / global_scale, kSmallestNormal));
    return {scale.bits(), lesser(1.0F / global_scale / float(scale), kLargestFloat)};
  }
}

}  // namespace falchion::detail
