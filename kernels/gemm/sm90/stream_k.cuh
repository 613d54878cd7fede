// The stream-K fixup. Several CTAs may each have some of a tile's k-blocks. The one that has the last finishes the
// tile, and the others send it their accumulators through the workspace.
//
// This cannot deadlock: a CTA waits only for CTAs of lower index, which started no later, and send before they wait.
#pragma once

#include "gemm/sm90/cells.cuh"
#include "ptx/flag.cuh"

namespace falchion::detail::gemm {

/// Each warp sends to, or receives from, the warp of the same index in the other CTA.
template <GemmConfig C>
class StreamKFixup {
  static constexpr int kOctets = Cells<C>::kOctets;

 public:
  FALCHION_DEVICE StreamKFixup(const GemmParams& params, ConsumerThread<C> thread) : params_(params), thread_(thread) {}

  /// Ahead of send(), so that the receiver does not poll memory that nothing has written.
  FALCHION_DEVICE void prepare() const { flag(blockIdx.x).lower(); }

  FALCHION_DEVICE void send(const Accumulators<C>& accumulators) const {
    float4* const to = slot(blockIdx.x);
    FALCHION_UNROLL
    for (int j = 0; j < kOctets; ++j) to[32 * j] = Cells<C>::octet(accumulators, j);
    flag(blockIdx.x).raise(params_.stream.password);
  }

  /// Adds the partial sums of the tile's earlier k-blocks, in a fixed order.
  FALCHION_DEVICE void receive(const Work<C>& work, Accumulators<C>& accumulators) const {
    uint32_t sender = blockIdx.x;
    FALCHION_ROLLED
    for (int missing = work.first_k_block; missing > 0; missing -= int(params_.stream.share)) {
      sender -= multicast_size<C>(params_);
      flag(sender).wait_for(params_.stream.password);
      const float4* const from = slot(sender);
      FALCHION_UNROLL
      for (int j = 0; j < kOctets; ++j) {
        const float4 octet = from[32 * j];
        accumulators[4 * j] += octet.x;
        accumulators[4 * j + 1] += octet.y;
        accumulators[4 * j + 2] += octet.z;
        accumulators[4 * j + 3] += octet.w;
      }
      flag(sender).lower();
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE uint32_t warp_of(uint32_t cta) const {
    return (cta * C.tile.warpgroups + thread_.warpgroup) * 4 + thread_.lane / 32;
  }
  [[nodiscard]] FALCHION_DEVICE ptx::Flag flag(uint32_t cta) const { return {params_.stream.flags + warp_of(cta)}; }
  [[nodiscard]] FALCHION_DEVICE float4* slot(uint32_t cta) const {
    return reinterpret_cast<float4*>(params_.stream.partials) + warp_of(cta) * kOctets * 32 + thread_.lane % 32;
  }

  const GemmParams& params_;
  ConsumerThread<C> thread_;
};

}  // namespace falchion::detail::gemm
