// Turns packed MX weights into wgmma's 8-bit register operand, by adding each block's exponent to its codes' own.
//
// Exponents are taken relative to the row's largest scale, which the epilogue multiplies back. A row whose exponent
// range is too wide for FP8 is decoded blockwise: its codes stay as they are, and each block is promoted on its own.
//
// A slice is one block. Lane t of a quad needs columns 4t to 4t + 3 of every 16, which in the packed layout are one
// half of the registers of two neighbouring lanes.
#pragma once

#include "common/gemm/config.hpp"
#include "gemm/decode/to_16bit.cuh"
#include "ptx/fp8.cuh"

namespace falchion::detail::gemm {

/// A lane's codes of one step, as an 8-bit wgmma wants them: half of the words of each of two neighbouring lanes.
template <Format F>
struct Fp8StepCodes {
  static constexpr int kWords = kStepSlices / FormatTraits<F>::kPerByte;

  struct alignas(4 * kWords) Half {
    uint32_t word[kWords];
  };

  Half first;
  Half second;

  FALCHION_DEVICE static Fp8StepCodes load(const uint8_t* codes, int lane) {
    const auto half = [&](int i) {
      const int offset = LaneCodes<F>::offset((lane & ~3) + lane % 2 * 2 + i, lane % 4 / 2 * kWords);
      return *reinterpret_cast<const Half*>(codes + offset);
    };
    return {half(0), half(1)};
  }
};

/// A lane's part of a k-block.
template <Format F>
struct Fp8KBlock {
  Fp8StepCodes<F> codes[2];
  LaneScales<F> scales[2];

  FALCHION_DEVICE static Fp8KBlock load(const uint8_t* units, int lane) {
    const uint8_t* const next = units + PackedLayout::unit_bytes(F);
    return {{Fp8StepCodes<F>::load(units, lane), Fp8StepCodes<F>::load(next, lane)},
            {LaneScales<F>::load(units, lane), LaneScales<F>::load(next, lane)}};
  }
};

/// What becomes of a block's exponent.
enum class Exponents : uint8_t {
  kInRange,    ///< it moves into the codes, and the row's range is known to fit
  kClamped,    ///< the same, and a block that lies too far below the row's largest is taken to lie at the limit
  kBlockwise,  ///< it stays outside the codes
};

template <Format F, Exponents E = Exponents::kInRange>
class ToFp8Source {
  static_assert(decodes_to_fp8(F));
  static constexpr bool kBlockwise = E == Exponents::kBlockwise;
  static constexpr bool kNibbles = FormatTraits<F>::kPerByte == 2;
  /// E5M2 has 27 exponents at which all of E2M1 is normal. FP8 is shifted in FP16.
  static constexpr int kTopField = kNibbles ? 27 : Float16::kBias;

 public:
  using Element = TypeOf<to_fp8_type(F)>;
  using Codes = Fp8KBlock<F>;

  /// The widest RowSummary::exponent_range that fits. MXFP4 then loses nothing. MXFP8 fills its type already, so any
  /// shift may round its smallest codes.
  FALCHION_DEVICE static constexpr int max_exponent_range(bool may_round) {
    return kNibbles ? kTopField - 1 : may_round ? 6 : 0;
  }

  FALCHION_DEVICE explicit ToFp8Source(SummaryPair summary)
      : to_field_{ptx::kept(kTopField - summary.row[0].top), ptx::kept(kTopField - summary.row[1].top)} {}

  /// What a row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE float correction(int row) const {
    return kBlockwise ? 1 : power_of_two(lesser((kNibbles ? kUnitField : kTopField) - 127 - to_field_[row], 127));
  }

  FALCHION_DEVICE static float scale(const Codes& k_block, int row, int slice) {
    return float(Float8E8M0FNU::from_bits(k_block.scales[slice / 2].get(row, slice % 2)));
  }

  FALCHION_DEVICE void decode(const Codes& k_block, int slice, ptx::Fragment& fragment) const {
    const auto& [first, second] = k_block.codes[slice / 2];
    const int block = slice % 2;
    FALCHION_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int field = ptx::add_byte(to_field_[row], k_block.scales[slice / 2].word[0], 2 * row + block);
      if constexpr (kNibbles) {
        const uint32_t codes = ptx::pick_bytes(first.word[block], second.word[block], row == 0 ? 0x6420 : 0x7531);
        look_up(codes,
                kBlockwise                 ? kUnitField
                : E == Exponents::kClamped ? greater(field, 1)
                                           : field,
                fragment[row], fragment[2 + row]);
      } else {
        FALCHION_UNROLL
        for (int i = 0; i < 2; ++i) {
          fragment[2 * i + row] = shift(first.word[2 * block + i], second.word[2 * block + i], row, field);
        }
      }
    }
  }

 private:
  static constexpr int kUnitField = 14;  // 0.5 in E5M2

  /// Byte c of `codes` has column c's code for `low` in its low half, and for `high` in its high half. `field` is the
  /// exponent that 0.5 gets. A block of zeros may have any, since the table's first entry does not depend on it.
  FALCHION_DEVICE static void look_up(uint32_t codes, uint32_t field, uint32_t& low, uint32_t& high) {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t small = field * 0x04040400 + 0x06040000;
    const uint32_t large = field * 0x04040404 + 0x0E0C0A08;
    const uint32_t magnitudes = codes & 0x77777777;
    const uint32_t first = ptx::pick_bytes(small, large, magnitudes);
    const uint32_t second = ptx::pick_bytes(small, large, magnitudes >> 16);
    low = ptx::pick_bytes(first, second, 0x6420) | (codes << 4 & kSigns);
    high = ptx::pick_bytes(first, second, 0x7531) | (codes & kSigns);
  }

  /// The row's two codes from each word, times the FP16 power of two whose exponent field is given.
  FALCHION_DEVICE static uint32_t shift(uint32_t first, uint32_t second, int row, int field) {
    if constexpr (kBlockwise) return ptx::pick_bytes(first, second, row == 0 ? 0x5410 : 0x7632);
    const uint32_t factor = ptx::broadcast(greater(field, 0) << Float16::kMantissaBits, 0);
    const auto shifted = [&](uint32_t word) -> uint32_t {
      return ptx::narrow_fp8<Element>(ptx::multiply<Float16>(ptx::widen_fp8<Element>(word >> 16 * row), factor));
    };
    return shifted(first) | shifted(second) << 16;
  }

  int to_field_[2];
};

}  // namespace falchion::detail::gemm
