// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "falchion/common/gemm_params.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::gemm {

/// The CTA's shared memory, laid out as GemmConfig describes.
template <GemmConfig C>
struct SharedMemory {
  uint8_t* base;
  int stages;

  [[nodiscard]] FALCHION_DEVICE uint8_t* tokens(int stage) const { return base + stage * C.token_bytes(); }
  [[nodiscard]] FALCHION_DEVICE uint8_t* store_buffer() const { return tokens(stages); }
  [[nodiscard]] FALCHION_DEVICE uint8_t* weights(int stage, int warpgroup) const {
    return store_buffer() + C.store_bytes() + stage * C.weight_bytes() + warpgroup * C.group_bytes();
  }

  [[nodiscard]] FALCHION_DEVICE ptx::Barrier full(int stage) const { return barrier(stage); }
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier empty(int stage) const { return barrier(kMaxStages + stage); }
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier inbox_full() const { return barrier(2 * kMaxStages); }

  [[nodiscard]] FALCHION_DEVICE ptx::Barrier barrier(int index) const {
    return {ptx::shared_address(weights(stages, 0)) + 8 * index};
  }
};

/// One thread's position in the ring. Stages are taken in order, and each is known by its index.
template <GemmConfig C>
class Ring {
 public:
  FALCHION_DEVICE explicit Ring(SharedMemory<C> shared) : shared_(shared) {}

  /// By one thread.
  FALCHION_DEVICE static void init(SharedMemory<C> shared) {
    for (int stage = 0; stage < shared.stages; ++stage) {
      shared.full(stage).init(1);
      shared.empty(stage).init(C.tile.consumers() / 32);
    }
  }

  /// For the producer: the next stage, once every consumer warp has released it. Its copies must bring `bytes` to
  /// full().
  FALCHION_DEVICE int next_to_fill(int bytes) {
    shared_.empty(stage_).wait(parity_ ^ 1);
    shared_.full(stage_).arrive_and_expect(bytes);
    return advance();
  }

  /// For a consumer: the next stage, once its bytes are in.
  FALCHION_DEVICE int next_to_read() {
    shared_.full(stage_).wait(parity_);
    return advance();
  }

  /// By a whole consumer warp, when nothing of its own reads the stage any more.
  FALCHION_DEVICE void release(int stage) const {
    if (threadIdx.x % 32 == 0) shared_.empty(stage).arrive();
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
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace falchion::detail::gemm
