// Conversions between pairs of FP8 and of FP16, from sm_89 on. The first value is in the low half.
#pragma once

#include "falchion/common/narrow_float.hpp"

namespace falchion::detail::ptx {

/// Exact, NaN and Inf included.
template <class T>
FALCHION_DEVICE uint32_t widen_fp8(uint16_t pair) {
  uint32_t wide;
  if constexpr (kSame<T, Float8E4M3FN>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide) : "h"(pair));
  }
  return wide;
}

/// Rounds to nearest even. NaN is kept; what is too large, Inf included, becomes the largest value of its sign.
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
