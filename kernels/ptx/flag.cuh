// Words in global memory by which one CTA tells another that its writes are done.
#pragma once

#include "ptx/barrier.cuh"

namespace falchion::detail::ptx {

/// A whole warp makes each call.
struct Flag {
  uint64_t* word;

  /// Whoever sees `value` also sees what the warp wrote before.
  FALCHION_DEVICE void raise(uint64_t value) const {
    __syncwarp();
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p st.release.gpu.global.b64 [%0], %1;}"
                 :
                 : "l"(word), "l"(value)
                 : "memory");
  }

  FALCHION_DEVICE void lower() const {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p st.relaxed.gpu.global.b64 [%0], 0;}"
                 :
                 : "l"(word)
                 : "memory");
  }

  FALCHION_DEVICE void wait_for(uint64_t value) const {
    uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(word) : "memory");
    } while (__any_sync(kWholeWarp, seen != value));
  }
};

}  // namespace falchion::detail::ptx
