// Rounds packed NVFP4 weights to E4M3, in the order of wgmma's 8-bit register operand. Only precision "fp8" allows
// that.
//
// A code times its block's scale has six significant bits, which FP16 holds and E4M3 does not. The product is made in
// FP16, under a power of two that puts the row's largest possible weight in E4M3's top binade, and is then rounded
// once. Any other factor for the row would round the products that E4M3 does hold, too.
#pragma once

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
  using KBlock = Fp8KBlock<F>;

  FALCHION_DEVICE explicit RoundingSource(SummaryPair summary)
      : factors_{factor_for(summary.row[0]) | factor_for(summary.row[1]) << 16} {}

  /// What a row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE float correction(int row) const {
    return power_of_two(Float16::kBias - int(factors_ >> (16 * row + Float16::kMantissaBits) & 31));
  }

  /// A slice has two blocks.
  FALCHION_DEVICE void decode(const KBlock& k_block, int slice, ptx::Fragment& fragment) const {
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

}  // namespace falchion::detail::gemm
