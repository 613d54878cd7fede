// Conversions and arithmetic on two narrow values in one register. The first value is in the low half.
#pragma once

#include "falchion/common/narrow_float.hpp"

namespace falchion::detail::ptx {

template <class T>
FALCHION_DEVICE float2 widen(uint32_t pair) {
  if constexpr (kSame<T, BFloat16>) {
    return {float_of(pair << 16), float_of(pair & 0xFFFF0000)};
  } else {
    float2 values;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

template <class T>
FALCHION_DEVICE uint32_t narrow(float first, float second) {
  uint32_t pair;
  if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

/// Whether saturate() has an instruction for T.
template <class T>
inline constexpr bool kConverts = FALCHION_SM >= 89 && (kSame<T, Float8E4M3FN> || kSame<T, Float8E5M2>);

/// Two T::saturate() codes of eight bits.
template <class T>
FALCHION_DEVICE uint16_t saturate(float first, float second) {
  uint16_t pair;
  if constexpr (!kConverts<T>) {
    pair = T::saturate(first).bits() | T::saturate(second).bits() << 8;
  } else if constexpr (kSame<T, Float8E4M3FN>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

/// max(|a|, |b|) in each half, or NaN if either is.
template <class T>
FALCHION_DEVICE uint32_t larger_magnitude(uint32_t a, uint32_t b) {
  if constexpr (kSame<T, BFloat16>) {
    asm("{.reg .b32 t; abs.bf16x2 t, %1; abs.bf16x2 %0, %0; max.NaN.bf16x2 %0, %0, t;}" : "+r"(a) : "r"(b));
  } else {
    asm("{.reg .b32 t; abs.f16x2 t, %1; abs.f16x2 %0, %0; max.NaN.f16x2 %0, %0, t;}" : "+r"(a) : "r"(b));
  }
  return a;
}

/// Subnormals are kept, going in and coming out.
template <class T>
FALCHION_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (kSame<T, BFloat16> && FALCHION_SM < 90) {
    // Adding -0 changes nothing, not even the sign of a zero.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  } else if constexpr (kSame<T, BFloat16>) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

/// a * b + c, rounded once.
template <class T>
FALCHION_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kSame<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// One half of `pair` in both halves. In this form it costs nothing: multiply() selects halves as it reads them.
FALCHION_DEVICE uint32_t broadcast(uint32_t pair, int half) {
  uint32_t both;
  if (half == 0) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(both) : "r"(pair));
  } else {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(both) : "r"(pair));
  }
  return both;
}

/// max(a + b, 0) in each signed half, for `a` from 0 and `b` from -1024, both up to 1024.
FALCHION_DEVICE uint32_t add_or_zero(uint32_t a, uint32_t b) {
  uint32_t sum;
#if FALCHION_SM >= 90
  asm("{.reg .b32 t; add.s16x2 t, %1, %2; max.s16x2 %0, t, %3;}" : "=r"(sum) : "r"(a), "r"(b), "r"(0));
#else
  // The least FP16 numbers add as their bits do, but they have a sign and a magnitude.
  const uint32_t negative = b >> 15 & 0x00010001;
  asm("fma.rn.relu.f16x2 %0, %1, %2, %3;"
      : "=r"(sum)
      : "r"(a), "r"(0x3C003C00), "r"((b ^ negative * 0x7FFF) + negative));
#endif
  return sum;
}

/// Each FP16 half, with an infinity brought back to the largest number of its sign.
FALCHION_DEVICE uint32_t saturate_halves(uint32_t pair) {
#if FALCHION_SM >= 86
  asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7BFF7BFF));
#else
  asm("{min.f16x2 %0, %0, %1; max.f16x2 %0, %0, %2;}" : "+r"(pair) : "r"(0x7BFF7BFF), "r"(0xFBFFFBFF));
#endif
  return pair;
}

/// (word & mask) | base, in one instruction. The compiler would take two, one for each constant.
FALCHION_DEVICE uint32_t mask_under(uint32_t word, uint32_t mask, uint32_t base) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(base));
  return word;
}

/// The bits of `under` where `mask` has ones, and those of `elsewhere`. In this form it stays one instruction: the
/// compiler would pull later masks into it.
FALCHION_DEVICE uint32_t merge_bits(uint32_t mask, uint32_t under, uint32_t elsewhere) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(under) : "r"(elsewhere), "r"(mask));
  return under;
}

/// Four of the eight bytes of `low` and `high`, one for each of the selector's first four nibbles. A nibble's top bit
/// asks for that byte's sign instead.
FALCHION_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

/// `sum` plus a byte of `word`, by one instruction of the multiplier. Decoders keep the logic unit busy.
FALCHION_DEVICE int add_byte(int sum, uint32_t word, int index) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1U << 8 * index));
  return sum;
}

/// Bytes 2 * `index` and the next, each extended to 16 bits with zeros or with its sign.
FALCHION_DEVICE uint32_t spread_bytes(uint32_t word, int index, bool with_sign) {
  return pick_bytes(word, 0, with_sign ? 0x9180 + index * 0x2222 : 0x4140 + index * 0x0202);
}

}  // namespace falchion::detail::ptx
