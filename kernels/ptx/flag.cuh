// Words in global memory by which one CTA tells another that its writes are done.
#pragma once

#include "ptx/barrier.cuh"

namespace falchion::detail::ptx {

// Sets p in one lane.
#if FALCHION_SM >= 90
#define FALCHION_ELECT ".reg .pred p; elect.sync _|p, 0xFFFFFFFF; "
#else
#define FALCHION_ELECT ".reg .pred p; .reg .b32 lane; mov.b32 lane, %%laneid; setp.eq.b32 p, lane, 0; "
#endif

/// A whole warp makes each call.
struct Flag {
  uint64_t* word;

  /// Whoever sees `value` also sees what the warp wrote before.
  FALCHION_DEVICE void raise(uint64_t value) const {
    __syncwarp();
    asm volatile("{" FALCHION_ELECT "@p st.release.gpu.global.b64 [%0], %1;}" : : "l"(word), "l"(value) : "memory");
  }

  FALCHION_DEVICE void lower() const {
    asm volatile("{" FALCHION_ELECT "@p st.relaxed.gpu.global.b64 [%0], 0;}" : : "l"(word) : "memory");
  }

  FALCHION_DEVICE void wait_for(uint64_t value) const {
    uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(word) : "memory");
    } while (__any_sync(kWholeWarp, seen != value));
  }
};

}  // namespace falchion::detail::ptx
