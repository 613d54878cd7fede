// The sum of one number from each thread of a row. The order of additions depends on the configuration alone.
#pragma once

#include "falchion/common/norm_params.hpp"
#include "ptx/cluster.cuh"

namespace falchion::detail::norm {

template <int Lanes>
FALCHION_DEVICE float sum_over_lanes(float value) {
  FALCHION_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ptx::kWholeWarp, value, distance);
  return value;
}

/// Every thread of the CTA constructs one, and calls it once.
template <NormConfig C>
class RowSum {
  static constexpr int kWarps = ceil_div(C.threads, 32);  // per row and CTA
  static constexpr int kPartials = kWarps * C.cluster;

 public:
  struct Shared {
    uint64_t barrier;
    float partial[C.rows][kPartials];
  };

  /// The first half of the cluster barrier comes here, so that loading the row hides it.
  FALCHION_DEVICE explicit RowSum(Shared& shared) : shared_(shared) {
    if constexpr (C.cluster > 1) {
      if (threadIdx.x == 0) {
        barrier().init(1);
        barrier().arrive_and_expect(kPartials * int{sizeof(float)});
        ptx::publish_barriers();
      }
      __syncwarp();
      ptx::cluster_arrive();
    }
  }

  FALCHION_DEVICE float operator()(float value) const {
    value = sum_over_lanes<lesser(C.threads, 32)>(value);
    if constexpr (kPartials == 1) return value;

    const int lane = int(threadIdx.x % 32);
    float* const partials = shared_.partial[threadIdx.x / C.threads];
    float* const mine = partials + blockIdx.x % C.cluster * kWarps + threadIdx.x % C.threads / 32;
    if constexpr (C.cluster > 1) {
      ptx::cluster_wait();
      if (lane < C.cluster) ptx::send(lane, ptx::shared_address(mine), barrier(), value);
      barrier().wait_for_cluster(0);
    } else {
      if (lane == 0) *mine = value;
      __syncthreads();
    }

    float total = 0;
    FALCHION_UNROLL
    for (int first = 0; first < kPartials; first += 32) total += first + lane < kPartials ? partials[first + lane] : 0;
    return sum_over_lanes<32>(total);
  }

 private:
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier barrier() const { return {ptx::shared_address(&shared_.barrier)}; }

  Shared& shared_;
};

}  // namespace falchion::detail::norm
