// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "falchion/common/gemm_params.hpp"
#include "ptx/cluster.cuh"

namespace falchion::detail::gemm {

/// The CTA's shared memory, laid out as GemmConfig describes.
template <GemmConfig C>
struct SharedMemory {
  uint8_t* base;
  int stages;

  [[nodiscard]] FALCHION_DEVICE uint8_t* right(int stage) const { return base + stage * C.tile_bytes(); }
  [[nodiscard]] FALCHION_DEVICE uint8_t* store_buffer() const { return right(stages); }
  /// Packed units go warpgroup by warpgroup, and tiles line by line.
  [[nodiscard]] FALCHION_DEVICE uint8_t* left(int stage, int warpgroup) const {
    if constexpr (C.packed()) return others(stage) + warpgroup * (C.left_bytes() / C.tile.warpgroups);
    return right(stage) + C.right_bytes() + warpgroup * kGroupRows * kLineBytes;
  }
  [[nodiscard]] FALCHION_DEVICE float* right_scales(int stage) const {
    return reinterpret_cast<float*>(others(stage) + (C.packed() ? C.left_bytes() : 0));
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
FALCHION_DEVICE int pair_size(const GemmParams& params) {
  return C.can_pair() ? params.pair : 1;
}

/// One warp's position in the ring. Stages are taken in order, and each is known by its index.
template <GemmConfig C>
class Ring {
 public:
  FALCHION_DEVICE Ring(const GemmParams& params, SharedMemory<C> shared)
      : shared_(shared), pair_(pair_size<C>(params)) {}

  /// By one thread. Scales come with an arrival from each of the producer's lanes.
  FALCHION_DEVICE void init() const {
    for (int stage = 0; stage < shared_.stages; ++stage) {
      shared_.full(stage).init(C.has_stage_scales() ? 33 : 1);
      shared_.empty(stage).init(pair_ * C.tile.consumers() / 32);
    }
  }

  /// For the producer: the next stage, once every consumer warp of the pair has released it.
  FALCHION_DEVICE int next_to_fill() {
    shared_.empty(stage_).wait(parity_ ^ 1);
    return advance();
  }

  /// For a consumer: the next stage, once its bytes are in.
  FALCHION_DEVICE int next_to_read() {
    shared_.full(stage_).wait(parity_);
    return advance();
  }

  /// By a whole consumer warp, when nothing of its own reads the stage any more.
  FALCHION_DEVICE void release(int stage) const {
    const int lane = int(threadIdx.x % 32);
    if (lane >= pair_) return;
    if constexpr (C.can_pair()) ptx::arrive_in_peer(shared_.empty(stage), lane);
    if constexpr (!C.can_pair()) shared_.empty(stage).arrive();
  }

  /// For the producer, last of all: a CTA must outlive its peer's arrivals.
  FALCHION_DEVICE void drain() {
    for (int i = 0; pair_ > 1 && i < shared_.stages; ++i) next_to_fill();
  }

 private:
  FALCHION_DEVICE int advance() {
    const int taken = stage_;
    if (++stage_ == shared_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
    return taken;
  }

  SharedMemory<C> shared_;
  int pair_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace falchion::detail::gemm
