// Turns packed codes and scales into wgmma's 16-bit register operand, exactly.
//
// An element's bits, put at the bottom of a 16-bit type's exponent and the top of its mantissa, are that element times
// a fixed power of two, subnormals included. One multiplication then undoes that power and applies the block's scale.
// The product is the true weight times a power of two that is constant along the row, and the epilogue removes it.
#pragma once

#include "common/formats/packed_layout.hpp"
#include "ptx/pair.cuh"
#include "ptx/wgmma.cuh"

namespace falchion::detail::gemm {

FALCHION_DEVICE constexpr uint32_t both_halves(uint32_t bits) { return (bits & 0xFFFF) * 0x10001; }

/// The summaries of a thread's two rows.
struct alignas(4) SummaryPair {
  RowSummary row[2];

  FALCHION_DEVICE static SummaryPair of_bits(uint32_t bits) { return __builtin_bit_cast(SummaryPair, bits); }

  /// The decoders do not look for NaN. One NaN weight spoils every result of its row, so it enters with the row's
  /// scale.
  [[nodiscard]] FALCHION_DEVICE float unless_nan(int h, float scale) const {
    return row[h].top == RowSummary::kNan ? float_of(kNanBits) : scale;
  }
};

/// Register r of a slice, as two values of T: the elements times 2^(Element::kBias - T::kBias).
template <Format F, class T>
FALCHION_DEVICE uint32_t place_elements(const LaneCodes<F>& codes, int slice, int r) {
  using Element = FormatTraits<F>::Element;
  const uint32_t word = codes.word(LaneCodes<F>::word_of(slice, r));
  const int place = LaneCodes<F>::place_of(slice, r);
  constexpr int kLift = T::kMantissaBits - BFloat16::kMantissaBits;
  if constexpr (Element::kWidth == 4 && FormatTraits<F>::kMx) {
    return NibbleFp4::pair(word, place, kLift, [](auto... bits) { return ptx::merge_bits(bits...); });
  } else if constexpr (Element::kWidth == 4) {
    return ScatteredFp4::pair(word, place, kLift);
  } else {
    constexpr int kShift = T::kMantissaBits - Element::kMantissaBits;
    return ptx::spread_bytes(word, place, true) << kShift & both_halves(0x8000 | 0x7F << kShift);
  }
}

/// E4M3 scales. Any of them times any E2M1 code is exact in both 16-bit types, so every row decodes alike.
template <Format F, class T>
class Fp8Scaling {
  using Element = FormatTraits<F>::Element;
  using Scale = FormatTraits<F>::Scale;
  static_assert(kSame<Element, Float4E2M1FN> && LaneScales<F>::kPerRow == kStepSlices);
  /// Multipliers are scale * 2^kLift, which is as large as T can hold.
  static constexpr int kLift = T::kBias - 8;

 public:
  FALCHION_DEVICE explicit Fp8Scaling(RowSummary /*row*/) {}

  /// What the row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE float correction() const { return power_of_two(T::kBias - Element::kBias - kLift); }

  /// The multiplier of a slice, in both halves. Slices j and j + 2 share all but the last step.
  [[nodiscard]] FALCHION_DEVICE uint32_t multiplier(const LaneScales<F>& scales, int row, int slice) const {
    constexpr int kShift = T::kMantissaBits - Scale::kMantissaBits;
    constexpr int kGap = T::kBias - Scale::kBias + kLift;  // may be too large for one multiplication
    constexpr int kFirst = lesser(kGap, T::kBias);
    const uint32_t turned = rotate_right(scales.word[row], LaneScales<F>::kRotation + 8 * (slice % 2) - kShift);
    uint32_t pair = ptx::multiply<T>(turned & both_halves(0x7F << kShift), two_to_the(kFirst));
    if constexpr (kGap > kFirst) pair = ptx::multiply<T>(pair, two_to_the(kGap - kFirst));
    return ptx::broadcast(pair, slice / 2);
  }

 private:
  FALCHION_DEVICE static constexpr uint32_t two_to_the(int exponent) {
    return both_halves((T::kBias + exponent) << T::kMantissaBits);
  }
};

/// E8M0 scales. Their range is wider than a 16-bit type's, so each row is first shifted into that type's range.
template <Format F, class T>
class MxScaling {
  using Element = FormatTraits<F>::Element;
  static constexpr bool kHalf = kSame<T, Float16>;
  static constexpr bool kE5M2 = kSame<Element, Float8E5M2>;
  static_assert(LaneScales<F>::kPerRow == 2);

 public:
  /// The widest RowSummary::exponent_range that decodes exactly. In FP16 the smallest weight is then 2^-24 or more.
  /// BF16 is cut well short of its own limit, to leave the FP32 accumulators room.
  static constexpr int kMaxExponentRange = !kHalf ? 64 : kE5M2 ? 8 : 22;

  FALCHION_DEVICE explicit MxScaling(RowSummary row) {
    // Decoded weights are the true ones times 2^lift. The row's top multiplier sets the ceiling, but E5M2 fills FP16's
    // range as it is. BF16 needs no more than lifts the smallest MX value, 2^-136 or 2^-143, out of its subnormals.
    const int ceiling = 127 + (kHalf && kE5M2 ? 0 : Element::kBias) - row.top;
    lift_ = kHalf ? ceiling : lesser(ceiling, kE5M2 ? 17 : 10);
    to_exponent_field_ = both_halves(lift_ + 2 * T::kBias - Element::kBias - 127);
  }

  [[nodiscard]] FALCHION_DEVICE float correction() const { return power_of_two(lesser(-lift_, 127)); }

  /// Blocks of zeros may have any scale below the top, so the exponent is kept from going negative.
  [[nodiscard]] FALCHION_DEVICE uint32_t multiplier(const LaneScales<F>& scales, int row, int slice) const {
    const uint32_t fields = ptx::add_or_zero(ptx::spread_bytes(scales.word[0], row, false), to_exponent_field_);
    return ptx::broadcast(fields << T::kMantissaBits, slice / 2);
  }

 private:
  int lift_;
  uint32_t to_exponent_field_;
};

template <Format F, class T>
FALCHION_DEVICE auto scaling_for(RowSummary row) {
  if constexpr (FormatTraits<F>::kMx) {
    return MxScaling<F, T>(row);
  } else {
    return Fp8Scaling<F, T>(row);
  }
}

/// A lane's part of a unit, in registers.
template <Format F>
struct PackedStep {
  LaneCodes<F> codes;
  LaneScales<F> scales;

  FALCHION_DEVICE static PackedStep load(const uint8_t* units, int step, int lane) {
    const uint8_t* const unit = units + step * PackedLayout::unit_bytes(F);
    return {LaneCodes<F>::load(unit, lane), LaneScales<F>::load(unit, lane)};
  }
};

/// Decodes a thread's two weight rows.
template <Format F, class T>
struct Decoder {
  using Scaling = decltype(scaling_for<F, T>({}));

  Scaling scaling[2];

  FALCHION_DEVICE explicit Decoder(SummaryPair summary) : scaling{Scaling(summary.row[0]), Scaling(summary.row[1])} {}

  /// What a row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE float correction(int row) const { return scaling[row].correction(); }

  FALCHION_DEVICE void operator()(const PackedStep<F>& step, int slice, ptx::Fragment& fragment) const {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = ptx::multiply<T>(place_elements<F, T>(step.codes, slice, r),
                                     scaling[r % 2].multiplier(step.scales, r % 2, slice));
    }
  }
};

}  // namespace falchion::detail::gemm
