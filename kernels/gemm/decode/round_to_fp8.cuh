// Rounds packed NVFP4 and integer weights to E4M3, in the order of wgmma's 8-bit register operand. Only precision "fp8"
// allows that.
//
// A code times its block's scale has more significant bits than E4M3 holds. The product is made in FP16, under a power
// of two that puts the row's largest possible weight near the top of E4M3, and is then rounded. For NVFP4 any other
// factor for the row would round the products that E4M3 does hold, too.
#pragma once

#include "gemm/decode/integers.cuh"
#include "gemm/decode/to_fp8.cuh"

namespace falchion::detail::gemm {

template <Format F>
class RoundingSource {
  using Scale = Float8E4M3FN;
  static_assert(rounds_to_fp8(F));
  /// The exponent field of a largest scale that needs no factor: 6 times such a scale is at most 360.
  static constexpr int kNeutralField = 12;

 public:
  using Element = Float8E4M3FN;
  using Codes = Fp8KBlock<F>;

  FALCHION_DEVICE explicit RoundingSource(SummaryPair summary)
      : factors_{factor_for(summary.row[0]) | factor_for(summary.row[1]) << 16} {}

  /// What a row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE float correction(int row) const {
    return power_of_two(Float16::kBias - int(factors_ >> (16 * row + Float16::kMantissaBits) & 31));
  }

  /// A slice has two blocks.
  FALCHION_DEVICE void decode(const Codes& k_block, int slice, ptx::Fragment& fragment) const {
    const auto& [first, second] = k_block.codes[slice / 2];
    FALCHION_UNROLL
    for (int row = 0; row < 2; ++row) {
      const uint32_t bytes = rotate_right(k_block.scales[slice / 2].word[row], LaneScales<F>::kRotation) & 0x7F7F7F7F;
      const uint32_t scales = ptx::widen_fp8<Scale>(uint16_t(bytes >> 16 * (slice % 2)));
      const uint32_t multipliers = ptx::multiply<Float16>(scales, ptx::broadcast(factors_, row));
      FALCHION_UNROLL
      for (int block = 0; block < 2; ++block) {
        const uint32_t multiplier = ptx::broadcast(multipliers, block);
        fragment[2 * block + row] = rounded(first.word[slice % 2], 2 * row + block, multiplier) |
                                    rounded(second.word[slice % 2], 2 * row + block, multiplier) << 16;
      }
    }
  }

 private:
  /// As an FP16 number. A weight that was packed with no largest scale on record may have any.
  FALCHION_DEVICE static uint32_t factor_for(RowSummary row) {
    const int field = row.top == 0 ? 15 : greater(row.top >> Scale::kMantissaBits & 15, 1);
    return (Float16::kBias + kNeutralField - field) << Float16::kMantissaBits;
  }

  /// The two codes at a place of the word.
  FALCHION_DEVICE static uint32_t rounded(uint32_t word, int place, uint32_t multiplier) {
    constexpr int kLift = Float16::kMantissaBits - BFloat16::kMantissaBits;
    constexpr uint32_t kUndo = both_halves((2 * Float16::kBias - Float4E2M1FN::kBias) << Float16::kMantissaBits);
    const uint32_t codes = ptx::multiply<Float16>(ScatteredFp4::pair(word, place, kLift), kUndo);
    return ptx::narrow_fp8<Element>(ptx::multiply<Float16>(codes, multiplier));
  }

  uint32_t factors_;  // of both rows
};

template <IntegerUnit U>
class IntegerRoundingSource {
  static constexpr int kBlocks = greater(U.blocks(), 1);
  /// Scales are brought below 2^kCeiling. A zero point may be any byte, and so a difference as large as 255.
  static constexpr int kCeiling = FormatTraits<U.format>::kPerByte == 2 && !U.has_zero_points ? 5 : 0;

 public:
  using Element = Float8E4M3FN;

  struct Codes {
    Fp8StepCodes<U.format> codes[2];
    BlockScales<U> blocks[kBlocks];

    FALCHION_DEVICE static Codes load(const uint8_t* unit, int lane) {
      using Step = Fp8StepCodes<U.format>;
      Codes loaded{{Step::load(unit, lane), Step::load(unit + U.codes_offset(1), lane)}};
      FALCHION_UNROLL
      for (int i = 0; i < kBlocks; ++i) loaded.blocks[i] = BlockScales<U>::in_unit(unit, i, lane);
      return loaded;
    }
  };

  FALCHION_DEVICE IntegerRoundingSource(SummaryPair summary, BlockScales<U> whole_rows)
      : summary_(summary), whole_rows_(whole_rows) {}

  /// What a row's accumulators must be multiplied by. A scale for the whole row stays out of the rounding.
  [[nodiscard]] FALCHION_DEVICE float correction(int row) const {
    return U.blocks() == 0 ? whole_rows_.scales[row] : float_of((127 - lift(row)) << 23);
  }

  FALCHION_DEVICE void decode(const Codes& k_block, int slice, ptx::Fragment& fragment) const {
    const BlockScales<U>& block = U.blocks() == 0 ? whole_rows_ : k_block.blocks[slice * kBlocks / 4];
    const auto lifted = [&](int row) { return block.scales[row] * float_of((127 + lift(row)) << 23); };
    const uint32_t multipliers = ptx::narrow<Float16>(lifted(0), lifted(1));
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int sixteen = 2 * (slice % 2) + r / 2;
      const auto rounded = [&](const auto& half) -> uint32_t {
        const uint32_t word = half.word[LaneCodes<U.format>::word_of(sixteen, 0)];
        uint32_t pair = Differences<U, Float16>::of(word, sixteen, r % 2, block.zero_points);
        if constexpr (U.blocks() > 0) pair = ptx::multiply<Float16>(pair, ptx::broadcast(multipliers, r % 2));
        return ptx::narrow_fp8<Element>(pair);
      };
      fragment[r] = rounded(k_block.codes[slice / 2].first) | rounded(k_block.codes[slice / 2].second) << 16;
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE int lift(int row) const {
    return lesser(greater(126 + kCeiling - summary_.row[row].top, -126), 126);
  }

  SummaryPair summary_;
  BlockScales<U> whole_rows_;
};

/// The source that turns a thread's rows of a packed matrix to FP8: the even `row` and the next, of `rows`.
template <GemmSide W, Exponents E = Exponents::kInRange>
FALCHION_DEVICE auto fp8_source(SummaryPair summary, const uint8_t* summaries, int rows, int row) {
  if constexpr (is_integer_format(W.format)) {
    return IntegerRoundingSource<W.unit()>(summary, BlockScales<W.unit()>::of_whole_rows(summaries, rows, row));
  } else {
    return Either<rounds_to_fp8(W.format), RoundingSource<W.format>, ToFp8Source<W.format, E>>(summary);
  }
}

}  // namespace falchion::detail::gemm
