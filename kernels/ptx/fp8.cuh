// Conversions between pairs of FP8 and of 16-bit types. The first value is in the low half.
#pragma once

#include "ptx/pair.cuh"

namespace falchion::detail::ptx {

/// Exact, NaN and Inf included.
template <class T, class Wide = Float16>
FALCHION_DEVICE uint32_t widen_fp8(uint16_t pair) {
  uint32_t wide;
  if constexpr (!kConverts<T> && kSame<T, Float8E4M3FN>) {
    // At the bottom of the wider exponent, a code is its value times a power of two.
    constexpr int kShift = Wide::kMantissaBits - T::kMantissaBits;
    constexpr uint32_t kOne = 0x00010001 << Wide::kMantissaBits;
    wide = spread_bytes(pair, 0, true) << kShift & (0x8000 | 0x7F << kShift) * 0x00010001U;
    wide = multiply<Wide>(wide, (2 * Wide::kBias - T::kBias) * kOne);
    // NaN has become 480. Times 1.125 * 2^(kBias - 8) it alone overflows, and Inf times 0 is NaN again.
    wide = multiply_add<Wide>(multiply<Wide>(wide, (2 * Wide::kBias - 8) * kOne + kOne / 8), 0, wide);
  } else if constexpr (kSame<Wide, BFloat16>) {
    const float2 values = widen<Float16>(widen_fp8<T>(pair));
    wide = narrow<BFloat16>(values.x, values.y);
  } else if constexpr (!kConverts<T>) {
    wide = pick_bytes(pair, 0, 0x1404);  // E5M2 is the top of FP16
  } else if constexpr (kSame<T, Float8E4M3FN>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide) : "h"(pair));
  }
  return wide;
}

/// From sm_89 on. Rounds to nearest even. NaN is kept; what is too large, Inf included, becomes the largest value of
/// its sign.
template <class T>
FALCHION_DEVICE uint16_t narrow_fp8(uint32_t f16x2) {
  uint16_t pair;
  if constexpr (kSame<T, Float8E4M3FN>) {
    asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(pair) : "r"(f16x2));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f16x2 %0, %1;" : "=h"(pair) : "r"(f16x2));
  }
  return pair;
}

}  // namespace falchion::detail::ptx
