// FP32 functions of one instruction, or a few.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail::ptx {

/// Good to two units in the last place. Subnormal results become zero.
FALCHION_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FALCHION_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Of normal numbers, within a unit in the last place and with no bias.
FALCHION_DEVICE float divide(float a, float b) {
  const float inverse = reciprocal(b);
  const float quotient = a * inverse;
  return fmaf(fmaf(-quotient, b, a), inverse, quotient);
}

/// Unlike fmaxf and fminf, these keep a NaN.
FALCHION_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FALCHION_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace falchion::detail::ptx
