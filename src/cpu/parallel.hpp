// Threads and vector instructions for plain loops.
#pragma once

#include <functional>

#include "falchion/common/base.hpp"

namespace falchion::detail::cpu {

/// Whether Highway chose AVX2 or something later for this CPU.
bool has_avx2();

#ifdef __x86_64__
/// One binary serves every x86-64 CPU: `body`, with all that it calls, is compiled a second time for AVX2.
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}
#endif

template <class Body>
void run_vectorised(const Body& body, int64_t begin, int64_t end) {
#ifdef __x86_64__
  if (has_avx2()) return run_with_avx2(body, begin, end);
#endif
  body(begin, end);
}

/// Calls task(i) for every i below `count`, on up to as many threads as OpenMP is set to, each in the default
/// floating-point mode. If tasks throw, the first exception comes out once all have ended.
void run_tasks(int64_t count, const std::function<void(int64_t)>& task);

/// Calls body(begin, end) on ranges that cover [0, count). An item handles about `item_size` elements.
template <class Body>
void parallel_for(int64_t count, int64_t item_size, const Body& body) {
  constexpr int64_t kTaskSize = 1 << 15;  // enough to pay for waking a thread
  const int64_t grain = ceil_div(kTaskSize, greater(item_size, 1));
  const auto task = [&](int64_t i) { run_vectorised(body, i * grain, lesser((i + 1) * grain, count)); };
  run_tasks(ceil_div(count, grain), std::cref(task));
}

}  // namespace falchion::detail::cpu
