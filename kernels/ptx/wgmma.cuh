// Hopper's tensor-core instructions.
#pragma once

#include "falchion/common/narrow_float.hpp"
#include "ptx/registers.cuh"

namespace falchion::detail::ptx {

/// A thread's share of 64 rows by 32 bytes of the left operand.
using Fragment = uint32_t[4];

/// Where a tile lies in shared memory, as a descriptor counts it.
struct TileAddress {
  uint32_t field;

  FALCHION_DEVICE static TileAddress of(uint32_t shared_address) { return {kept((shared_address & 0x3FFFF) >> 4)}; }
};

/// A tile of 128-byte lines under the 128-byte swizzle. The lines run along K, or if `Transposed` along 64 rows, with
/// 64 such lines before the next 64 rows.
template <bool Transposed>
struct TileDescriptor {
  uint64_t bits;

  /// Of one among tiles that lie `Stride` bytes apart.
  template <int Stride>
  FALCHION_DEVICE static TileDescriptor at(TileAddress first, int index) {
    constexpr uint32_t kNextRows = Transposed ? 8192 >> 4 : 0;
    constexpr uint32_t kNextLinesAndSwizzle = 1024 >> 4 | 1 << 30;
    TileDescriptor made;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(made.bits)
        : "r"(first.field + index * (Stride >> 4) + (kNextRows << 16)), "n"(kNextLinesAndSwizzle));
    return made;
  }

  /// Adding to all 64 bits takes one instruction. Adding to the low half takes two more, to rejoin the halves.
  [[nodiscard]] FALCHION_DEVICE TileDescriptor plus(int bytes) const { return {bits + (bytes >> 4)}; }
};

FALCHION_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FALCHION_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Returns once at most `Pending` committed groups are still running.
template <int Pending>
FALCHION_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Inline assembly has no loops, so each width spells out its accumulators.
// clang-format off
#define FALCHION_SLOTS_8 "%0,%1,%2,%3"
#define FALCHION_SLOTS_16 FALCHION_SLOTS_8 ",%4,%5,%6,%7"
#define FALCHION_SLOTS_32 FALCHION_SLOTS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FALCHION_SLOTS_48 FALCHION_SLOTS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FALCHION_SLOTS_64 FALCHION_SLOTS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FALCHION_SLOTS_80 FALCHION_SLOTS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FALCHION_SLOTS_96 FALCHION_SLOTS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FALCHION_SLOTS_128 FALCHION_SLOTS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FALCHION_SLOTS_144 FALCHION_SLOTS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FALCHION_SLOTS_160 FALCHION_SLOTS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FALCHION_SLOTS_176 FALCHION_SLOTS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FALCHION_SLOTS_192 FALCHION_SLOTS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FALCHION_SLOTS_208 FALCHION_SLOTS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FALCHION_SLOTS_224 FALCHION_SLOTS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FALCHION_SLOTS_256 FALCHION_SLOTS_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define FALCHION_BIND_8(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define FALCHION_BIND_16(c, i) FALCHION_BIND_8(c, i), FALCHION_BIND_8(c, (i) + 4)
#define FALCHION_BIND_32(c, i) FALCHION_BIND_16(c, i), FALCHION_BIND_16(c, (i) + 8)
#define FALCHION_BIND_48(c, i) FALCHION_BIND_32(c, i), FALCHION_BIND_16(c, (i) + 16)
#define FALCHION_BIND_64(c, i) FALCHION_BIND_32(c, i), FALCHION_BIND_32(c, (i) + 16)
#define FALCHION_BIND_80(c, i) FALCHION_BIND_64(c, i), FALCHION_BIND_16(c, (i) + 32)
#define FALCHION_BIND_96(c, i) FALCHION_BIND_64(c, i), FALCHION_BIND_32(c, (i) + 32)
#define FALCHION_BIND_128(c, i) FALCHION_BIND_64(c, i), FALCHION_BIND_64(c, (i) + 32)
#define FALCHION_BIND_144(c, i) FALCHION_BIND_128(c, i), FALCHION_BIND_16(c, (i) + 64)
#define FALCHION_BIND_160(c, i) FALCHION_BIND_144(c, i), FALCHION_BIND_16(c, (i) + 72)
#define FALCHION_BIND_176(c, i) FALCHION_BIND_160(c, i), FALCHION_BIND_16(c, (i) + 80)
#define FALCHION_BIND_192(c, i) FALCHION_BIND_176(c, i), FALCHION_BIND_16(c, (i) + 88)
#define FALCHION_BIND_208(c, i) FALCHION_BIND_192(c, i), FALCHION_BIND_16(c, (i) + 96)
#define FALCHION_BIND_224(c, i) FALCHION_BIND_208(c, i), FALCHION_BIND_16(c, (i) + 104)
#define FALCHION_BIND_256(c, i) FALCHION_BIND_128(c, i), FALCHION_BIND_128(c, (i) + 64)

// `flag` and `operands` name inputs, whose numbers follow those of the accumulators.
#define FALCHION_WGMMA_IF(TypeA, TypeB, n, form, sum, flag, operands, tail, ...)                                  \
  if constexpr (kSame<A, TypeA> && kSame<B, TypeB>)                                                               \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n form           \
                 " {" FALCHION_SLOTS_##n "}, " operands ", p" tail ";}"                                           \
                 : FALCHION_BIND_##n(sum, 0) : "r"(int{accumulate}), __VA_ARGS__)

#define FALCHION_WGMMA_FLOATS(n, flag, operands, transposes, ...)                                                 \
  FALCHION_WGMMA_IF(BFloat16, BFloat16, n, "k16.f32.bf16.bf16", "+f", flag, operands, ", 1, 1, " transposes, __VA_ARGS__); \
  FALCHION_WGMMA_IF(Float16, Float16, n, "k16.f32.f16.f16", "+f", flag, operands, ", 1, 1, " transposes, __VA_ARGS__); \
  FALCHION_WGMMA_IF(Float8E4M3FN, Float8E4M3FN, n, "k32.f32.e4m3.e4m3", "+f", flag, operands, ", 1, 1", __VA_ARGS__); \
  FALCHION_WGMMA_IF(Float8E4M3FN, Float8E5M2, n, "k32.f32.e4m3.e5m2", "+f", flag, operands, ", 1, 1", __VA_ARGS__); \
  FALCHION_WGMMA_IF(Float8E5M2, Float8E4M3FN, n, "k32.f32.e5m2.e4m3", "+f", flag, operands, ", 1, 1", __VA_ARGS__); \
  FALCHION_WGMMA_IF(Float8E5M2, Float8E5M2, n, "k32.f32.e5m2.e5m2", "+f", flag, operands, ", 1, 1", __VA_ARGS__)

#define FALCHION_WGMMA_OTHERS(n, flag, operands, ...)                                                             \
  FALCHION_WGMMA_IF(float, float, n, "k8.f32.tf32.tf32", "+f", flag, operands, ", 1, 1", __VA_ARGS__);            \
  FALCHION_WGMMA_IF(int8_t, int8_t, n, "k32.s32.s8.s8", "+r", flag, operands, "", __VA_ARGS__);                   \
  FALCHION_WGMMA_IF(int8_t, uint8_t, n, "k32.s32.s8.u8", "+r", flag, operands, "", __VA_ARGS__);                  \
  FALCHION_WGMMA_IF(uint8_t, int8_t, n, "k32.s32.u8.s8", "+r", flag, operands, "", __VA_ARGS__);                  \
  FALCHION_WGMMA_IF(uint8_t, uint8_t, n, "k32.s32.u8.u8", "+r", flag, operands, "", __VA_ARGS__)

#define FALCHION_WGMMA(n, i0, i1, i2, i3, i4, i5)                                                                 \
  template <class A, class B>                                                                                     \
  struct Wgmma<n, A, B> {                                                                                         \
    FALCHION_DEVICE static void start(float* d, const Fragment& a, TileDescriptor<false> b, bool accumulate) {    \
      FALCHION_WGMMA_FLOATS(n, "%" #i0, "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5, "0",                      \
                            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits));                             \
    }                                                                                                             \
    template <class Sum, bool TransposedA, bool TransposedB>                                                      \
    FALCHION_DEVICE static void start(Sum* d, TileDescriptor<TransposedA> a, TileDescriptor<TransposedB> b,       \
                                      bool accumulate) {                                                          \
      FALCHION_WGMMA_FLOATS(n, "%" #i0, "%" #i1 ", %" #i2, "%" #i3 ", %" #i4,                                     \
                            "l"(a.bits), "l"(b.bits), "n"(int{TransposedA}), "n"(int{TransposedB}));              \
      FALCHION_WGMMA_OTHERS(n, "%" #i0, "%" #i1 ", %" #i2, "l"(a.bits), "l"(b.bits));                             \
    }                                                                                                             \
  }

/// start(d, a, b, accumulate) begins d = a * b.T, or d += a * b.T, over 32 bytes of K. A warpgroup's 64 rows of `a` are
/// in registers or in shared memory, the N rows of `b` in shared memory, and each thread has N / 2 sums.
template <int N, class A, class B>
struct Wgmma;

FALCHION_WGMMA(8, 4, 5, 6, 7, 8, 9);
FALCHION_WGMMA(16, 8, 9, 10, 11, 12, 13);
FALCHION_WGMMA(32, 16, 17, 18, 19, 20, 21);
FALCHION_WGMMA(48, 24, 25, 26, 27, 28, 29);
FALCHION_WGMMA(64, 32, 33, 34, 35, 36, 37);
FALCHION_WGMMA(80, 40, 41, 42, 43, 44, 45);
FALCHION_WGMMA(96, 48, 49, 50, 51, 52, 53);
FALCHION_WGMMA(128, 64, 65, 66, 67, 68, 69);
FALCHION_WGMMA(144, 72, 73, 74, 75, 76, 77);
FALCHION_WGMMA(160, 80, 81, 82, 83, 84, 85);
FALCHION_WGMMA(176, 88, 89, 90, 91, 92, 93);
FALCHION_WGMMA(192, 96, 97, 98, 99, 100, 101);
FALCHION_WGMMA(208, 104, 105, 106, 107, 108, 109);
FALCHION_WGMMA(224, 112, 113, 114, 115, 116, 117);
FALCHION_WGMMA(256, 128, 129, 130, 131, 132, 133);
// clang-format on

}  // namespace falchion::detail::ptx
