// Hopper's tensor-core instructions, and the register management that goes with them.
#pragma once

#include "falchion/common/narrow_float.hpp"

namespace falchion::detail::ptx {

/// A K-major tile of 128-byte rows under the 128-byte swizzle, in which groups of eight rows lie 1024 bytes apart.
struct TileDescriptor {
  uint32_t address_field;

  FALCHION_DEVICE static TileDescriptor at(uint32_t shared_address) { return {(shared_address & 0x3FFFF) >> 4}; }
  [[nodiscard]] FALCHION_DEVICE TileDescriptor plus(int bytes) const { return {address_field + (bytes >> 4)}; }
  [[nodiscard]] FALCHION_DEVICE uint64_t bits() const {
    return address_field | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
  }
};

// These count with an index: a long range-for may stay rolled, which would put the whole array in local memory.

template <int N>
FALCHION_DEVICE void clear(float (&registers)[N]) {
  FALCHION_UNROLL
  for (int i = 0; i < N; ++i) registers[i] = 0;
}

/// Stops the compiler from moving work on these registers across a neighbouring wgmma fence or wait.
template <int N>
FALCHION_DEVICE void pin(float (&registers)[N]) {
  FALCHION_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
FALCHION_DEVICE void pin(uint32_t (&registers)[N]) {
  FALCHION_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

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
#define FALCHION_SLOTS_64 FALCHION_SLOTS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FALCHION_SLOTS_96 FALCHION_SLOTS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FALCHION_SLOTS_128 FALCHION_SLOTS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FALCHION_SLOTS_192 FALCHION_SLOTS_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FALCHION_SLOTS_256 FALCHION_SLOTS_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define FALCHION_BIND_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define FALCHION_BIND_16(i) FALCHION_BIND_8(i), FALCHION_BIND_8((i) + 4)
#define FALCHION_BIND_32(i) FALCHION_BIND_16(i), FALCHION_BIND_16((i) + 8)
#define FALCHION_BIND_64(i) FALCHION_BIND_32(i), FALCHION_BIND_32((i) + 16)
#define FALCHION_BIND_96(i) FALCHION_BIND_64(i), FALCHION_BIND_32((i) + 32)
#define FALCHION_BIND_128(i) FALCHION_BIND_64(i), FALCHION_BIND_64((i) + 32)
#define FALCHION_BIND_192(i) FALCHION_BIND_128(i), FALCHION_BIND_64((i) + 64)
#define FALCHION_BIND_256(i) FALCHION_BIND_128(i), FALCHION_BIND_128((i) + 64)

#define FALCHION_WGMMA_ASM(n, type, inputs)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                    \
               " {" FALCHION_SLOTS_##n "}, " inputs ", 1, 1, 1, 0;"                               \
               : FALCHION_BIND_##n(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()))

#define FALCHION_WGMMA(n, inputs)                                                                 \
  template <class T>                                                                              \
  FALCHION_DEVICE void wgmma(float (&d)[(n) / 2], const uint32_t (&a)[4], TileDescriptor b) {     \
    if constexpr (kSame<T, BFloat16>) FALCHION_WGMMA_ASM(n, "bf16", inputs);                      \
    if constexpr (kSame<T, Float16>) FALCHION_WGMMA_ASM(n, "f16", inputs);                        \
  }

/// wgmma<T>(d, a, b) starts d += a * b, for a warpgroup's 64 x 16 `a` in registers and a 16 x n `b` in shared memory.
FALCHION_WGMMA(8, "{%4,%5,%6,%7}, %8")
FALCHION_WGMMA(16, "{%8,%9,%10,%11}, %12")
FALCHION_WGMMA(32, "{%16,%17,%18,%19}, %20")
FALCHION_WGMMA(64, "{%32,%33,%34,%35}, %36")
FALCHION_WGMMA(96, "{%48,%49,%50,%51}, %52")
FALCHION_WGMMA(128, "{%64,%65,%66,%67}, %68")
FALCHION_WGMMA(192, "{%96,%97,%98,%99}, %100")
FALCHION_WGMMA(256, "{%128,%129,%130,%131}, %132")
// clang-format on

/// A whole warpgroup calls these. Taking blocks until another warpgroup has given enough.
template <int Registers>
FALCHION_DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
FALCHION_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace falchion::detail::ptx
