// The main loops.
#pragma once

#include "chunk.cuh"
#include "gemm/sm80/fragments.cuh"

namespace falchion::detail::gemm::sm80 {

template <AmpereTile Tile>
struct Accumulators {
  float at[Tile.strips()][Tile.octets()][4] = {};
};

/// Shared memory is read a slice ahead of the products. So a stage is done with, and the barrier comes, before its last
/// slice, whose products then cover the first reads of the next stage.
template <AmpereConfig C>
FALCHION_DEVICE void accumulate(Ring<C>& ring, auto& weights, Accumulators<C.tile>& accumulators) {
  using T = TypeOf<C.tokens>;
  const Place<C.tile> place;
  TokenFragments<C> tokens[2];
  tokens[0].read(ring.stage(), place, 0);
  FALCHION_UNROLL
  for (int strip = 0; strip < C.tile.strips(); ++strip) weights.read(ring.stage() + C.token_bytes(), strip, 0);

  FALCHION_ROLLED
  do {
    // Under block scales a step is summed from zero, and that sum is scaled in FP32.
    Accumulators<C.tile> of_step;
    Accumulators<C.tile>& sums = C.block_scales() ? of_step : accumulators;
    FALCHION_UNROLL
    for (int slice = 0; slice < kStepSlices; ++slice) {
      const int next = (slice + 1) % kStepSlices;
      if (next == 0) ring.advance();
      tokens[next % 2].read(ring.stage(), place, next);
      FALCHION_UNROLL
      for (int strip = 0; strip < C.tile.strips(); ++strip) {
        Fragment fragment;
        weights.decode(strip, slice, fragment);
        weights.read(ring.stage() + C.token_bytes(), strip, next);
        FALCHION_UNROLL
        for (int j = 0; j < C.tile.octets(); ++j) {
          ptx::mma<T, T>(sums.at[strip][j], fragment, tokens[slice % 2].word(j, 0), tokens[slice % 2].word(j, 1));
        }
      }
      if (slice == (ring.kRefillsLate ? 0 : kStepSlices - 1)) ring.refill();
    }
    if constexpr (C.block_scales()) {
      FALCHION_UNROLL
      for (int i = 0; i < C.tile.strips() * C.tile.octets() * 4; ++i) {
        const int strip = i / 4 / C.tile.octets();
        const float scale = i % 4 < 2 ? weights.scales(strip).x : weights.scales(strip).y;
        float& total = accumulators.at[strip][i / 4 % C.tile.octets()][i % 4];
        total = fmaf(of_step.at[strip][i / 4 % C.tile.octets()][i % 4], scale, total);
      }
    }
  } while (ring.has_stage());
}

/// A lane's two MX weights of one of its rows, among eight of a unit's columns.
template <Format F>
FALCHION_DEVICE float2 wide_weights(const uint8_t* unit, int lane, int row, int first_column) {
  using Traits = FormatTraits<F>;
  const int slice = first_column / 16;
  const int r = first_column / 8 % 2 * 2 + row;
  const auto word =
      *reinterpret_cast<const uint32_t*>(unit + LaneCodes<F>::offset(lane, LaneCodes<F>::word_of(slice, r)));
  const int place = LaneCodes<F>::place_of(slice, r);
  const uint32_t codes = word >> (Traits::kPerByte == 2 ? 4 : 16) * place;
  const float scale =
      value_of<typename Traits::Scale>(LaneScales<F>::load(unit, lane).get(row, first_column / Traits::kBlock));
  return {value_of<typename Traits::Element>(codes) * scale,
          value_of<typename Traits::Element>(codes >> (Traits::kPerByte == 2 ? 16 : 8)) * scale};
}

/// For tiles with an MX row whose exponent range is too wide for 16 bits. TF32 holds MX values and 16-bit tokens as
/// they are. It is several times slower.
template <AmpereConfig C>
FALCHION_DEVICE void accumulate_wide(Ring<C>& ring, const PackedWeights<C>& weights,
                                     Accumulators<C.tile>& accumulators) {
  const Place<C.tile> place;
  FALCHION_ROLLED
  do {
    if (ring.kRefillsLate) ring.refill();
    const uint8_t* const unit =
        weights.k_block(ring.stage() + C.token_bytes()) + place.step % 2 * C.weights.step_bytes();
    FALCHION_ROLLED
    for (int column = 0; column < kStepColumns; column += 8) {
      // The instruction takes columns t and t + 4 from lane t. Both operands give it 2t and 2t + 1 instead.
      const uint32_t mine = ring.stage() + TokenPanels<C>::offset(place.step, place.first_token + place.lane / 4,
                                                                  2 * column + place.lane % 4 * 4);
      FALCHION_UNROLL
      for (int strip = 0; strip < C.tile.strips(); ++strip) {
        const float2 first = wide_weights<C.weights.format>(unit, weights.lane(strip), 0, column);
        const float2 second = wide_weights<C.weights.format>(unit, weights.lane(strip), 1, column);
        FALCHION_UNROLL
        for (int j = 0; j < C.tile.octets(); ++j) {
          const uint32_t pair =
              *ptx::shared_pointer<const uint32_t>(TokenPanels<C>::moved(mine, j * place.kOctetStride, 0));
          ptx::mma_tf32(accumulators.at[strip][j], {first.x, second.x, first.y, second.y},
                        ptx::widen<TypeOf<C.tokens>>(pair));
        }
      }
    }
    ring.advance();
    if (!ring.kRefillsLate) ring.refill();
  } while (ring.has_stage());
}

}  // namespace falchion::detail::gemm::sm80
