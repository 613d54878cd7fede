// The tensor memory accelerator: asynchronous copies between global and shared memory, each issued by one thread.
#pragma once

#include "common/params/tensor_map.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::ptx {

/// How long the L2 keeps what a copy brings in. What many CTAs read at once must be copied with none: even the normal
/// one makes that up to a third slower.
struct CachePolicy {
  uint64_t bits;

  FALCHION_DEVICE static CachePolicy normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  FALCHION_DEVICE static CachePolicy read_once() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

/// True in one lane of a converged warp.
FALCHION_DEVICE bool elect_one() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

FALCHION_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Any GPU has this one, which asks for the bytes round one address.
FALCHION_DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

/// The L2 is coherent, so this is safe even while another kernel writes the bytes.
FALCHION_DEVICE void prefetch_to_l2(const void* from, int bytes, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"(policy.bits));
}

FALCHION_DEVICE void load_bytes(uint32_t to, const void* from, int bytes, Barrier barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address), "l"(policy.bits)
      : "memory");
}

FALCHION_DEVICE void load_bytes(uint32_t to, const void* from, int bytes, Barrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address)
               : "memory");
}

/// The first element of a box in a stack of matrices, innermost coordinate first.
struct Corner {
  int along;
  int line;
  int matrix;
};

FALCHION_DEVICE void prefetch_to_l2(const TensorMap& map, Corner at, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
               "r"(at.along), "r"(at.line), "r"(at.matrix), "l"(policy.bits));
}

/// What lies outside the tensor arrives as zeros, and still counts towards the barrier's bytes.
FALCHION_DEVICE void load_box(uint32_t to, const TensorMap& map, Corner at, Barrier barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(to), "l"(&map), "r"(at.along), "r"(at.line), "r"(at.matrix), "r"(barrier.address), "l"(policy.bits)
      : "memory");
}

FALCHION_DEVICE void load_box(uint32_t to, const TensorMap& map, Corner at, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(to), "l"(&map), "r"(at.along), "r"(at.line), "r"(at.matrix), "r"(barrier.address)
      : "memory");
}

/// As load_box(), to the same address and barrier in both CTAs of a cluster of two.
FALCHION_DEVICE void multicast_box(uint32_t to, const TensorMap& map, Corner at, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(to), "l"(&map), "r"(at.along), "r"(at.line), "r"(at.matrix), "r"(barrier.address), "h"(uint16_t{0b11})
      : "memory");
}

/// What lies outside the tensor is dropped.
FALCHION_DEVICE void store_box(const TensorMap& map, Corner at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(at.along), "r"(at.line), "r"(at.matrix), "r"(from)
      : "memory");
}

/// For what is too scattered for TMA. Each thread copies its own words, and then calls arrive_after_words().
FALCHION_DEVICE void load_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

FALCHION_DEVICE void arrive_after_words(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

/// Returns once this thread's store_box() calls have finished reading shared memory.
FALCHION_DEVICE void wait_for_store_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Orders this thread's shared-memory writes before later reads by TMA.
FALCHION_DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// The offset of a byte in a tile whose rows, of 128 or 64 bytes, are under the swizzle of that size.
template <int RowBytes = 128>
FALCHION_DEVICE int swizzled(int row, int byte) {
  return row * RowBytes + (byte ^ (row & 7) / (128 / RowBytes) << 4);
}

}  // namespace falchion::detail::ptx
