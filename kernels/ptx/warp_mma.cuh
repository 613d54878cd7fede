// The tensor-core instructions of a single warp, and the copies that feed them. All are in sm_80 and later.
#pragma once

#include "falchion/common/narrow_float.hpp"

namespace falchion::detail::ptx {

/// Starts to copy the first `bytes` of 16 into shared memory, and fills the rest with zeros.
FALCHION_DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

FALCHION_DEVICE void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Copies 4 or 16 bytes if they are `wanted`, or writes `zeros` in their place. It is one instruction, with no branch.
template <int Bytes>
FALCHION_DEVICE void copy_async_if(bool wanted, uint32_t to, const void* from, bool zeros) {
#define FALCHION_COPY_IF(form)                                            \
  asm volatile(                                                           \
      "{.reg .pred p, z; setp.ne.b32 p, %2, 0; setp.ne.b32 z, %3, 0;"     \
      "@p cp.async" form " [%0], [%1], %4, z;}"                           \
      :                                                                   \
      : "r"(to), "l"(from), "r"(int{wanted}), "r"(int{zeros}), "n"(Bytes) \
      : "memory")
  if constexpr (Bytes == 16) FALCHION_COPY_IF(".cg.shared.global.L2::128B");
  if constexpr (Bytes == 4) FALCHION_COPY_IF(".ca.shared.global");
}

FALCHION_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once at most `Pending` of this thread's committed groups are still on their way.
template <int Pending>
FALCHION_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l%8 of matrix l/8.
template <bool Transpose>
FALCHION_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
#define FALCHION_LDMATRIX(form)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                    \
               : "r"(row)                                                              \
               : "memory")
  if constexpr (Transpose) FALCHION_LDMATRIX(".trans");
  if constexpr (!Transpose) FALCHION_LDMATRIX("");
}

/// d += a * b for a warp's 16 rows of `a` and 8 rows of `b`, over 32 bytes of K.
template <class A, class B, class Sum>
FALCHION_DEVICE void mma(Sum (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FALCHION_MMA(form, sum)                                                         \
  asm("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<A, BFloat16>) FALCHION_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (kSame<A, Float16>) FALCHION_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (kSame<A, int8_t> && kSame<B, int8_t>) FALCHION_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (kSame<A, int8_t> && kSame<B, uint8_t>) FALCHION_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  if constexpr (kSame<A, uint8_t> && kSame<B, int8_t>) FALCHION_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  if constexpr (kSame<A, uint8_t> && kSame<B, uint8_t>) FALCHION_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
}

/// d[0..3] += a * b for a warp's 16 x 8 `a` and 8 x 8 `b`, of which TF32 keeps 10 mantissa bits.
FALCHION_DEVICE void mma_tf32(float* d, float4 a, float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(bits_of(a.x)), "r"(bits_of(a.y)), "r"(bits_of(a.z)), "r"(bits_of(a.w)), "r"(bits_of(b.x)),
        "r"(bits_of(b.y)));
}

}  // namespace falchion::detail::ptx
