// Thread-block clusters, and writes into a peer's shared memory.
#pragma once

#include "ptx/barrier.cuh"

namespace falchion::detail::ptx {

/// The two halves of the cluster barrier. Threads that have exited count as arrived.
FALCHION_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
FALCHION_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// Both halves, and what the threads wrote before it is seen after it.
FALCHION_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

FALCHION_DEVICE uint32_t address_in_peer(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// The barrier's address is from address_in_peer().
FALCHION_DEVICE void arrive_in_cluster(Barrier barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier.address) : "memory");
}

/// Writes to `address` in CTA `rank`, and credits the bytes to that CTA's `barrier`.
FALCHION_DEVICE void send(int rank, uint32_t address, Barrier barrier, float value) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
               :
               : "r"(address_in_peer(address, rank)), "r"(address_in_peer(barrier.address, rank)), "f"(value)
               : "memory");
}

FALCHION_DEVICE void send(int rank, uint32_t address, Barrier barrier, float2 values) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
               :
               : "r"(address_in_peer(address, rank)), "r"(address_in_peer(barrier.address, rank)), "f"(values.x),
                 "f"(values.y)
               : "memory");
}

FALCHION_DEVICE void send(int rank, uint32_t address, Barrier barrier, float4 values) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(address_in_peer(address, rank)), "r"(address_in_peer(barrier.address, rank)), "f"(values.x),
                 "f"(values.y), "f"(values.z), "f"(values.w)
               : "memory");
}

}  // namespace falchion::detail::ptx
