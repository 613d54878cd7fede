// 16-bit tokens by weights of any format, on sm_80 and later: alone, in batches or in groups.
//
// A multistage kernel, in which every warp both copies and multiplies. Weights stay in their own format as far as the
// registers, where they are decoded into mma.sync's A operand.
#pragma once

#include "gemm/sm80/finish.cuh"

namespace falchion::detail::gemm::sm80 {

template <AmpereConfig C>
FALCHION_DEVICE void ampere(const AmpereParams& params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  auto& scale_bias = *reinterpret_cast<ScaleBias<C.tile>*>(dynamic_shared);
  uint8_t* const stages = dynamic_shared + C.tile.scale_bias_bytes();

  ptx::wait_for_previous_kernel();
  Schedule<C> schedule(params);
  for (Work work; schedule.next(work);) {
    const ScaleBiasLoader<C> loader(params, work);
    Weights<C> weights(params, work);
    Ring<C> ring(params, work, ptx::shared_address(stages));
    Finisher<C>::prepare(params, work);

    const bool extreme = ring.open(loader.has_extreme_row()) && (C.mx() || C.may_overflow());
    loader.publish(scale_bias, extreme);
    Accumulators<C.tile> accumulators;
    if (!extreme) {
      accumulate(ring, weights, accumulators);
    } else if constexpr (C.mx()) {
      accumulate_wide(ring, weights, accumulators);
    } else if constexpr (C.may_overflow()) {
      PackedWeights<C, true> saturating(params, work);
      accumulate(ring, saturating, accumulators);
    }
    Finisher<C>(params, work, scale_bias, reinterpret_cast<float*>(stages))(accumulators);
  }
}

}  // namespace falchion::detail::gemm::sm80
