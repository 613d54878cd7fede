// Turns packed integer codes into the tensor cores' 16-bit register operand: (code - zero point) * scale, rounded once.
//
// A code that is left where it lies in its word, under a fixed exponent, is a 16-bit number that grows in even steps
// with the code. One fused multiply-add makes the exact difference from the zero point of that, and one multiplication
// applies the scale: 13 instructions for eight 4-bit weights, of which only five need the logic unit.
#pragma once

#include "chunk.cuh"
#include "gemm/decode/to_16bit.cuh"

namespace falchion::detail::gemm {

/// The scales and zero points of a thread's two rows in one block.
template <IntegerUnit U>
struct BlockScales {
  using Scale = TypeOf<U.scale>;

  Chunk<Scale, 2> scales;
  uint32_t zero_points;  ///< a byte each

  FALCHION_DEVICE static BlockScales at(const uint8_t* scales, const uint8_t* zero_points) {
    constexpr uint32_t kSymmetric = info_of(U.format).symmetric_zero_point() * 0x0101;
    return {*reinterpret_cast<const Chunk<Scale, 2>*>(scales),
            U.has_zero_points ? *reinterpret_cast<const uint16_t*>(zero_points) : kSymmetric};
  }

  /// Of a block of a unit. Nothing, for a format with one scale for each row.
  FALCHION_DEVICE static BlockScales in_unit(const uint8_t* unit, int block, int lane) {
    if constexpr (U.blocks() == 0) return {};
    return at(unit + U.scale_offset(block, lane / 4 * 2), unit + U.zero_point_offset(block, lane / 4 * 2));
  }

  /// Of the even `row` and the next, in a matrix of `rows` rows. Nothing, for a format with blocks.
  FALCHION_DEVICE static BlockScales of_whole_rows(const uint8_t* summaries, int rows, int row) {
    if constexpr (U.blocks() > 0) return {};
    const PackedLayout tail{U.format, rows, 0, U.scale, U.has_zero_points};
    return at(summaries + tail.row_scale_offset(row), summaries + tail.row_zero_point_offset(row));
  }
};

/// Codes less their zero point, as exact pairs of T, times kUnit.
///
/// In FP16 a code lies under the exponent of 1024. BF16's mantissa is too short for that, but its eight lowest bits
/// count evenly from the subnormals into the first binade, so there a code needs no exponent at all.
template <IntegerUnit U, class T>
class Differences {
  static constexpr bool kHalf = kSame<T, Float16>;
  static constexpr bool kNibbles = FormatTraits<U.format>::kPerByte == 2;
  static constexpr uint32_t kExponent = kHalf ? 0x6400 : 0;

 public:
  /// The step of a BF16 subnormal is 2^-133, and no multiplier is above 2^127.
  static constexpr float kUnit = kHalf ? 1 : 0x1p-6F;

  /// Of register r of a slice, which lies in `word`.
  FALCHION_DEVICE static uint32_t of(uint32_t word, int slice, int r, uint32_t zero_points) {
    const int place = LaneCodes<U.format>::place_of(slice, r);
    const int lift = kNibbles ? 4 * (place % 2) : 0;  // bits above the bottom of the mantissa
    const uint32_t codes = kNibbles ? ptx::mask_under(word >> 8 * (place / 2), both_halves(0xF << lift), kBase)
                                    : ptx::pick_bytes(word, kBase, 0x5150 + 0x0202 * place);
    const uint32_t gain = both_halves(((kHalf ? T::kBias : 2 * T::kBias) - lift) << T::kMantissaBits);
    return ptx::multiply_add<T>(codes, gain, ptx::broadcast(offsets(zero_points, lift), r % 2));
  }

 private:
  static constexpr uint32_t kBase = both_halves(kExponent);

  /// For both rows: minus what the zero point would come to as a code, with FP16's 1024.
  FALCHION_DEVICE static uint32_t offsets(uint32_t zero_points, int lift) {
    if constexpr (!U.has_zero_points) {
      constexpr int kZeroPoint = info_of(U.format).symmetric_zero_point();
      return both_halves(T(-kUnit * float(kZeroPoint + (kHalf ? 1024 >> lift : 0))).bits());
    }
    const uint32_t placed = ptx::pick_bytes(zero_points, kBase, 0x5150);
    const uint32_t gain = both_halves(T(kHalf ? -1.0F : -0x1p127F).bits());
    return ptx::multiply_add<T>(placed, gain, both_halves(T(kHalf ? float(1024 - (1024 >> lift)) : 0).bits()));
  }
};

/// A lane's part of one step of a unit, in registers.
template <IntegerUnit U>
struct IntegerStep {
  static constexpr int kBlocks = greater(U.blocks() / 2, 1);

  LaneCodes<U.format> codes;
  BlockScales<U> blocks[kBlocks];

  FALCHION_DEVICE static IntegerStep load(const uint8_t* unit, int step, int lane) {
    IntegerStep loaded{LaneCodes<U.format>::load(unit + U.codes_offset(step), lane)};
    FALCHION_UNROLL
    for (int i = 0; i < kBlocks; ++i) loaded.blocks[i] = BlockScales<U>::in_unit(unit, step * U.blocks() / 2 + i, lane);
    return loaded;
  }
};

/// A row whose RowSummary::top is no higher has scales below 256, and so no weight that is too large for FP16.
inline constexpr int kHighestSafeTop = 127 + 7;

/// Decodes a thread's two weight rows.
template <IntegerUnit U, class T, bool MayOverflow = kSame<T, Float16>>
struct IntegerDecoder {
  using Scale = TypeOf<U.scale>;

  BlockScales<U> whole_rows;

  /// What a row's accumulators must be multiplied by.
  [[nodiscard]] FALCHION_DEVICE static float correction(int /*row*/) { return 1 / Differences<U, T>::kUnit; }

  FALCHION_DEVICE void operator()(const IntegerStep<U>& step, int slice, ptx::Fragment& fragment) const {
    const BlockScales<U>& block = U.blocks() == 0 ? whole_rows : step.blocks[slice * step.kBlocks / kStepSlices];
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      const uint32_t word = step.codes.word(LaneCodes<U.format>::word_of(slice, r));
      fragment[r] = scaled(Differences<U, T>::of(word, slice, r, block.zero_points), block.scales, r % 2);
      // A weight saturates, and quantizing one near FP16's largest does give such codes and scales.
      if constexpr (MayOverflow) fragment[r] = ptx::saturate_halves(fragment[r]);
    }
  }

 private:
  FALCHION_DEVICE static uint32_t scaled(uint32_t differences, const Chunk<Scale, 2>& scales, int row) {
    if constexpr (kSame<Scale, T>) {
      return ptx::multiply<T>(differences, ptx::broadcast(scales.word[0], row));
    } else if constexpr (kSame<Scale, Float16> && FormatTraits<U.format>::kPerByte == 2) {
      // An FP16 scale is the sum of two BF16 numbers. The smaller has so few bits that its product is exact.
      const uint32_t high = ptx::narrow<T>(scales[0], scales[1]);
      const uint32_t low = ptx::narrow<T>(scales[0] - ptx::widen<T>(high).x, scales[1] - ptx::widen<T>(high).y);
      return ptx::multiply_add<T>(differences, ptx::broadcast(high, row),
                                  ptx::multiply<T>(differences, ptx::broadcast(low, row)));
    } else {
      const float2 values = ptx::widen<T>(differences);
      return ptx::narrow<T>(values.x * scales[row], values.y * scales[row]);
    }
  }
};

}  // namespace falchion::detail::gemm
