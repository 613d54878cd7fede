// From a stage into mma.sync's operands. Weights are A, 16 rows at a time, and tokens are B.
//
// A slice is 16 columns. Each kind of weights has read(), which takes a strip's part of a slice into registers without
// waiting for it, and decode(), which makes a fragment of what the last read() of that strip took.
#pragma once

#include "gemm/decode/integers.cuh"
#include "gemm/sm80/load.cuh"
#include "ptx/fp8.cuh"

namespace falchion::detail::gemm::sm80 {

using ptx::Fragment;

/// A warp's tokens, for one slice.
template <AmpereConfig C>
struct TokenFragments {
  using From = TokenPanels<C>;
  static constexpr int kStride = Place<C.tile>::kOctetStride;

  Fragment of_two[C.tile.octets() / 2];

  FALCHION_DEVICE void read(uint32_t stage, Place<C.tile> place, int slice) {
    const int token = place.first_token + place.lane / 16 * kStride + place.lane % 8;
    const uint32_t mine = stage + From::offset(place.step, token, place.lane / 8 % 2 * 16);
    FALCHION_UNROLL
    for (int i = 0; i < C.tile.octets() / 2; ++i) {
      ptx::load_matrices<false>(of_two[i], From::moved(mine, 2 * i * kStride, 32 * slice));
    }
  }

  [[nodiscard]] FALCHION_DEVICE uint32_t word(int octet, int half) const {
    return of_two[octet / 2][octet % 2 * 2 + half];
  }
};

/// Weights of the tokens' type, or FP8.
template <AmpereConfig C>
class PlainWeights {
  using From = WeightPanels<C>;
  static constexpr bool kFp8 = From::kElementBytes == 1;

 public:
  FALCHION_DEVICE PlainWeights(const AmpereParams& /*params*/, const Work& /*work*/) {}

  FALCHION_DEVICE void read(uint32_t weights, int strip, int slice) {
    const int lane = place_.lane;
    if constexpr (kFp8) {
      const uint32_t mine = weights + From::offset(place_.step, place_.row(0), lane % 4 * 2);
      FALCHION_UNROLL
      for (int r = 0; r < 4; ++r) {
        held_[strip][r] =
            *ptx::shared_pointer<const uint16_t>(From::moved(mine, 16 * strip + r % 2, 16 * slice) + r / 2 * 8);
      }
    } else {
      const int row = place_.first_row + lane % 8 * 2 + lane / 8 % 2;
      const uint32_t mine = weights + From::offset(place_.step, row, lane / 16 * 16);
      ptx::load_matrices<false>(held_[strip], From::moved(mine, 16 * strip, 32 * slice));
    }
    if (C.block_scales() && slice == kStepSlices - 1) {
      const int index = place_.step * C.tile.rows + place_.row(strip);
      scales_[strip] =
          *ptx::shared_pointer<const float2>(weights + C.tile.steps * From::kBytes + index * sizeof(float));
    }
  }

  FALCHION_DEVICE void decode(int strip, int /*slice*/, Fragment& fragment) const {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = held_[strip][r];
      if constexpr (kFp8) fragment[r] = ptx::widen_fp8<TypeOf<C.weights.element>, TypeOf<C.tokens>>(fragment[r]);
    }
  }

  /// The block scales of a thread's two rows. They come with a step's last slice.
  [[nodiscard]] FALCHION_DEVICE float2 scales(int strip) const { return scales_[strip]; }

 private:
  Place<C.tile> place_;
  Fragment held_[C.tile.strips()];
  float2 scales_[C.tile.strips()];
};

/// What a packed matrix keeps for each row, after its groups.
struct PackedRows {
  const uint8_t* summaries;
  int rows;

  FALCHION_DEVICE PackedRows(const AmpereParams& params, const Work& work)
      : summaries(params.weights.data + work.matrix * params.weights.matrix_stride + params.summaries_offset),
        rows(params.weights.rows) {}

  /// The first of the pair that holds a row. Past the end it is the last pair.
  [[nodiscard]] FALCHION_DEVICE int pair_of(int row) const { return lesser(row, rows - 1) & ~1; }

  [[nodiscard]] FALCHION_DEVICE const SummaryPair& summary(int row) const {
    return reinterpret_cast<const SummaryPair*>(summaries)[pair_of(row) / 2];
  }
};

/// Packed weights. A strip of a unit is what one warp of a warpgroup takes on Hopper, so it decodes in the same way.
template <AmpereConfig C, bool MayOverflow = false>
class PackedWeights {
  using T = TypeOf<C.tokens>;
  using Step = Either<C.integers(), IntegerStep<C.weights.unit()>, PackedStep<C.weights.format>>;
  using OfRows = Either<C.integers(), BlockScales<C.weights.unit()>, SummaryPair>;
  using RowDecoder =
      Either<C.integers(), IntegerDecoder<C.weights.unit(), T, MayOverflow>, Decoder<C.weights.format, T>>;
  /// A stage that holds half of a unit of integers has the scales after the codes, and before them, in turns.
  static constexpr bool kAlternates = C.integers() && C.tile.steps == 1;

 public:
  FALCHION_DEVICE PackedWeights(const AmpereParams& params, const Work& work)
      : half_(kAlternates ? work.begin % 2 : place_.step % 2) {
    const PackedRows matrix(params, work);
    FALCHION_UNROLL
    for (int strip = 0; strip < C.tile.strips(); ++strip) {
      const int row = work.first_row + place_.row(strip);
      if constexpr (C.integers()) {
        of_rows_[strip] = OfRows::of_whole_rows(matrix.summaries, matrix.rows, matrix.pair_of(row));
      } else {
        of_rows_[strip] = matrix.summary(row);
      }
    }
  }

  /// Where this warp's k-block begins, or would if the stage had all of it.
  [[nodiscard]] FALCHION_DEVICE const uint8_t* k_block(uint32_t weights) const {
    weights += place_.first_row / kGroupRows * C.group_bytes() + place_.step / 2 * C.k_block_bytes();
    return ptx::shared_pointer<const uint8_t>(weights) - (kAlternates ? half_ * C.weights.second_step_offset() : 0);
  }

  /// Of the unit's 128.
  [[nodiscard]] FALCHION_DEVICE int lane(int strip) const {
    return (C.tile.warp_rows == kGroupRows ? 0 : place_.first_row % kGroupRows * 2) + 32 * strip + place_.lane;
  }

  /// A step's first slice brings all four.
  FALCHION_DEVICE void read(uint32_t weights, int strip, int slice) {
    if (slice > 0) return;
    held_[strip] = Step::load(k_block(weights), half_, lane(strip));
    if (kAlternates && strip == C.tile.strips() - 1) half_ ^= 1;
  }

  FALCHION_DEVICE void decode(int strip, int slice, Fragment& fragment) const {
    const RowDecoder decoder{of_rows_[strip]};
    decoder(held_[strip], slice, fragment);
  }

 private:
  Place<C.tile> place_;
  int half_;  // of the k-block
  OfRows of_rows_[C.tile.strips()];
  Step held_[C.tile.strips()];
};

template <AmpereConfig C>
using Weights = Either<C.packed(), PackedWeights<C>, PlainWeights<C>>;

}  // namespace falchion::detail::gemm::sm80
