// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "common/params/gemm.hpp"
#include "ptx/cluster.cuh"

namespace falchion::detail::gemm {

/// The CTA's shared memory, laid out as GemmConfig describes.
template <GemmConfig C>
struct SharedMemory {
  /// From one stage's left operand to the next one's.
  static constexpr int kLeftStride = C.packed() ? C.stage_bytes() - C.tile_bytes() : C.tile_bytes();

  uint8_t* base;
  int stages;

  [[nodiscard]] FALCHION_DEVICE uint8_t* right(int stage) const { return base + stage * C.tile_bytes(); }
  [[nodiscard]] FALCHION_DEVICE uint8_t* store_buffer() const { return right(stages); }
  /// Packed units go warpgroup by warpgroup, and tiles line by line.
  [[nodiscard]] FALCHION_DEVICE uint8_t* left(int stage, int warpgroup) const {
    if constexpr (C.packed()) return others(stage) + warpgroup * (C.left_bytes() / C.tile.warpgroups);
    return right(stage) + C.right_bytes() + warpgroup * kGroupRows * kLineBytes;
  }
  [[nodiscard]] FALCHION_DEVICE uint8_t* summaries(int stage) const {
    return others(stage) + (C.packed() ? C.left_bytes() : 0);
  }
  [[nodiscard]] FALCHION_DEVICE float* right_scales(int stage) const {
    return reinterpret_cast<float*>(summaries(stage) + C.summary_bytes());
  }
  [[nodiscard]] FALCHION_DEVICE float* left_scales(int stage) const {
    return right_scales(stage) + C.right.scale_slots(C.tile.width);
  }

  [[nodiscard]] FALCHION_DEVICE ptx::Barrier full(int stage) const { return barrier(stage); }
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier empty(int stage) const { return barrier(kMaxStages + stage); }
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier inbox_full() const { return barrier(2 * kMaxStages); }

  [[nodiscard]] FALCHION_DEVICE uint8_t* others(int stage) const {
    return store_buffer() + C.store_bytes() + stage * (C.stage_bytes() - C.tile_bytes());
  }
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier barrier(int index) const {
    return {ptx::shared_address(others(stages)) + 8 * index};
  }
};

template <GemmConfig C>
FALCHION_DEVICE int multicast_size(const GemmParams& params) {
  return C.can_multicast() ? params.multicast : 1;
}

/// compute-sanitizer's racecheck does not see that __syncwarp() puts every lane's reads before one lane's arrival, and
/// reports the other 31. Kernels that are compiled for it have each lane arrive as well.
#ifdef FALCHION_RACECHECK
inline constexpr bool kRacecheck = true;
#else
inline constexpr bool kRacecheck = false;
#endif

/// One warp's position in the ring. Stages are taken in order, and each is known by its index.
template <GemmConfig C>
class Ring {
 public:
  /// The shuffles hide these addresses from the compiler, which would work them out anew at every stage.
  FALCHION_DEVICE Ring(const GemmParams& params, SharedMemory<C> shared)
      : stages_(shared.stages), full_(ptx::uniform(int(shared.full(0).address))) {
    const int lane = int(threadIdx.x % 32);
    const uint32_t empty = shared.empty(0).address;
    const uint32_t mine = lane >= multicast_size<C>(params) ? 0
                          : C.can_multicast()               ? ptx::address_in_peer(empty, lane)
                                                            : empty;
    to_release_ = __shfl_sync(ptx::kWholeWarp, mine, lane);
  }

  /// By one thread of each consumer warp, since a warp sets up only one barrier at a time. Scales come with an arrival
  /// from each of the producer's lanes.
  FALCHION_DEVICE static void init(const GemmParams& params, SharedMemory<C> shared, int warp) {
    FALCHION_ROLLED
    for (int stage = warp; stage < shared.stages; stage += C.tile.consumers() / 32) {
      shared.full(stage).init(C.has_stage_scales() ? 33 : 1);
      shared.empty(stage).init(multicast_size<C>(params) * C.tile.consumers() / 32 +
                               (kRacecheck ? C.tile.consumers() : 0));
    }
  }

  /// For the producer: the next stage, once every consumer warp of the cluster has released it.
  FALCHION_DEVICE int next_to_fill() {
    full(kMaxStages + stage_).wait(parity_ ^ 1);
    return advance();
  }

  /// For a consumer: the next stage, once its bytes are in.
  FALCHION_DEVICE int next_to_read() {
    peek();
    return advance();
  }

  /// The same stage, which stays the next.
  FALCHION_DEVICE int peek() const {
    full(stage_).wait(parity_);
    return stage_;
  }

  /// By a whole consumer warp, when nothing of its own reads the stage any more. One lane arrives for the warp.
  FALCHION_DEVICE void release(int stage) const {
    __syncwarp();
    if constexpr (kRacecheck) full(kMaxStages + stage).arrive();
    if (to_release_ == 0) return;
    const ptx::Barrier empty{to_release_ + 8 * stage};
    C.can_multicast() ? ptx::arrive_in_cluster(empty) : empty.arrive();
  }

  /// The last thing that a multicasting producer does: its CTA must not exit while the peer may still arrive here.
  FALCHION_DEVICE void drain() {
    for (int i = 0; i < stages_; ++i) next_to_fill();
  }

 private:
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier full(int stage) const { return {full_ + 8 * stage}; }

  FALCHION_DEVICE int advance() {
    const int taken = stage_;
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
    return taken;
  }

  int stages_;
  uint32_t full_;
  uint32_t to_release_;  // the first stage's barrier in the CTA that this lane tells, if any
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace falchion::detail::gemm
