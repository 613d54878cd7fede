// Floating-point types narrower than FP32. Widening is exact, and narrowing rounds to nearest, ties to even.
// Both are written as selects over integers, so that compilers vectorise loops of them.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion {
namespace detail {

/// What a type does with its largest exponent.
enum class Specials : uint8_t {
  kInfinityAndNan,  ///< as IEEE 754
  kNan,             ///< numbers, but for all ones
  kNone,            ///< numbers
};

template <class Storage, int Exponent, int Mantissa, Specials Top>
class NarrowFloat {
 public:
  static constexpr int kWidth = 1 + Exponent + Mantissa;
  static constexpr int kMantissaBits = Mantissa;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr bool kHasInfinity = Top == Specials::kInfinityAndNan;

  NarrowFloat() = default;

  /// What is too large becomes infinity. A type with no infinity gives NaN, and one with neither its largest value.
  FALCHION_HOST_DEVICE constexpr explicit NarrowFloat(float value)
      : bits_(encode(value, lesser(kLargest + 1, kAllOnes))) {}

  /// What is too large, infinity included, becomes the largest value of its sign.
  FALCHION_HOST_DEVICE static constexpr NarrowFloat saturate(float value) { return from_bits(encode(value, kLargest)); }

  FALCHION_HOST_DEVICE static constexpr NarrowFloat from_bits(Storage bits) {
    NarrowFloat result{};
    result.bits_ = bits;
    return result;
  }

  FALCHION_HOST_DEVICE static constexpr NarrowFloat largest() { return from_bits(kLargest); }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Storage bits() const { return bits_; }

  FALCHION_HOST_DEVICE constexpr explicit operator float() const {
    if constexpr (Exponent == 8) return float_of(uint32_t{bits_} << kDropped);
    const uint32_t code = bits_ & kAllOnes;
    const uint32_t subnormal = bits_of(float(int(code)) * power_of_two(kUlpExponent));
    const uint32_t finite = code >> Mantissa == 0 ? subnormal : (code << kDropped) + kRebias;
    const uint32_t special = kHasInfinity && code == kLargest + 1 ? kInfinityBits : kNanBits;
    return float_of((code > kLargest ? special : finite) | uint32_t{bits_} >> (kWidth - 1) << 31);
  }

 private:
  static constexpr int kDropped = 23 - Mantissa;
  static constexpr int kUlpExponent = 1 - kBias - Mantissa;  // of the smallest subnormal
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kAllOnes = (1U << (kWidth - 1)) - 1;
  static constexpr uint32_t kLargest = kAllOnes - (kHasInfinity ? 1U << Mantissa : uint32_t{Top == Specials::kNan});

  FALCHION_HOST_DEVICE static constexpr Storage encode(float value, uint32_t ceiling) {
    const uint32_t magnitude = magnitude_bits(value);
    const uint32_t nudge = (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    uint32_t code = (magnitude - kRebias + nudge) >> kDropped;
    if constexpr (Exponent < 8) {
      // Adding a number whose last place is worth one subnormal step lets the FP32 adder do the rounding.
      constexpr float kAnchor = power_of_two(kUlpExponent + 23);
      const uint32_t subnormal = bits_of(float_of(magnitude) + kAnchor) - bits_of(kAnchor);
      code = magnitude < kRebias + (1U << 23) ? subnormal : code;
    }
    const uint32_t sign = bits_of(value) >> 31 << (kWidth - 1);
    return Storage(magnitude > kInfinityBits ? kAllOnes : lesser(code, ceiling) | sign);
  }

  Storage bits_;
};

}  // namespace detail

using Float16 = detail::NarrowFloat<uint16_t, 5, 10, detail::Specials::kInfinityAndNan>;
using BFloat16 = detail::NarrowFloat<uint16_t, 8, 7, detail::Specials::kInfinityAndNan>;
using Float8E4M3FN = detail::NarrowFloat<uint8_t, 4, 3, detail::Specials::kNan>;
using Float8E5M2 = detail::NarrowFloat<uint8_t, 5, 2, detail::Specials::kInfinityAndNan>;
/// One code in the low four bits of a byte. It has no NaN: as in NVIDIA's hardware, NaN narrows to +6.
using Float4E2M1FN = detail::NarrowFloat<uint8_t, 2, 1, detail::Specials::kNone>;

/// The powers of two from 2^-127 to 2^127, and NaN. There is no sign and no zero.
class Float8E8M0FNU {
 public:
  static constexpr int kWidth = 8;
  static constexpr int kBias = 127;

  Float8E8M0FNU() = default;

  /// Rounds |value| up, as NVIDIA's hardware does. Above 2^127 the result is NaN.
  FALCHION_HOST_DEVICE constexpr explicit Float8E8M0FNU(float value) {
    const uint32_t magnitude = detail::magnitude_bits(value);
    bits_ = uint8_t(magnitude <= kSmallestBits ? 0 : detail::lesser((magnitude + 0x7FFFFF) >> 23, 255));
  }

  FALCHION_HOST_DEVICE static constexpr Float8E8M0FNU from_bits(uint8_t bits) {
    Float8E8M0FNU result{};
    result.bits_ = bits;
    return result;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr uint8_t bits() const { return bits_; }

  FALCHION_HOST_DEVICE constexpr explicit operator float() const {
    return detail::float_of(bits_ == 255 ? detail::kNanBits : detail::greater(uint32_t{bits_} << 23, kSmallestBits));
  }

 private:
  static constexpr uint32_t kSmallestBits = 0x00400000;  // 2^-127 is subnormal in FP32

  uint8_t bits_;
};

}  // namespace falchion
