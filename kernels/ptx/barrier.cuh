// Synchronisation: within a warp, a CTA and a cluster, and with the previous kernel.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail::ptx {

inline constexpr uint32_t kWholeWarp = ~0U;

/// A value that is the same in every lane, in a form that tells the compiler so.
FALCHION_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

FALCHION_DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

template <class T>
FALCHION_DEVICE T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Named barriers: `id` is 1 to 15.
FALCHION_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

FALCHION_DEVICE bool any_thread(int id, int threads, bool vote) {
  int result;
  asm volatile("{.reg .pred p; setp.ne.s32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p;}"
               : "=r"(result)
               : "r"(id), "r"(threads), "r"(int{vote})
               : "memory");
  return uniform(result) != 0;
}

/// Every kernel is launched so that it may start before the previous one ends. It must call this before it reads or
/// writes global memory.
FALCHION_DEVICE void wait_for_previous_kernel() {
#if FALCHION_SM >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FALCHION_DEVICE void let_next_kernel_start() {
#if FALCHION_SM >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// An mbarrier in shared memory. A phase ends when all its arrivals and all its expected bytes are in.
struct Barrier {
  uint32_t address;

  FALCHION_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  FALCHION_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  FALCHION_DEVICE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Returns once the phase of this parity has ended. On a fresh barrier, parity 1 has.
  FALCHION_DEVICE void wait(int parity) const {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }

  /// As wait(), for bytes that other CTAs send.
  FALCHION_DEVICE void wait_for_cluster(int parity) const {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

/// Follows Barrier::init(), before the CTA or cluster barrier that announces it.
FALCHION_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace falchion::detail::ptx
