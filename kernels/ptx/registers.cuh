// Control over a thread's registers.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail::ptx {

// These count with an index: a long range-for may stay rolled, which would put the whole array in local memory.

template <class T, int N>
FALCHION_DEVICE void clear(T (&registers)[N]) {
  FALCHION_UNROLL
  for (int i = 0; i < N; ++i) registers[i] = 0;
}

/// Calls visit(index) with a constant below N. A rolled loop can then pick among registers, which have no addresses.
template <int N, class Visit>
FALCHION_DEVICE void with_constant(int index, Visit visit) {
  FALCHION_UNROLL
  for (int known = 0; known < N; ++known) {
    if (known == index) visit(known);
  }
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

/// The same value, worked out here and kept. Left alone, the compiler moves cheap arithmetic to where it is used: into
/// every turn of a loop, or behind it.
template <class T>
FALCHION_DEVICE T kept(T value) {
  if constexpr (sizeof(T) == 8) {  // NOLINT(bugprone-branch-clone): the constraints differ
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

/// threadIdx.x, read here and now. What follows from it cannot be worked out earlier and kept in registers.
FALCHION_DEVICE uint32_t thread_index_anew() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index)::"memory");
  return index;
}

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
