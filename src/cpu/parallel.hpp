// Threads and vector instructions for plain loops.
#pragma once

#include <atomic>
#include <exception>

#include "core/process.hpp"
#include "falchion/common/base.hpp"

extern "C" int omp_get_max_threads();  // clang-tidy comes without <omp.h>

namespace falchion::detail::cpu {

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
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body, begin, end);
#endif
  body(begin, end);
}

/// Calls body(begin, end) on ranges that cover [0, count). An item handles about `item_size` elements.
template <class Body>
void parallel_for(int64_t count, int64_t item_size, const Body& body) {
  constexpr int64_t kTaskSize = 1 << 15;  // enough to pay for waking a thread
  const int64_t grain = ceil_div(kTaskSize, greater(item_size, 1));
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto run_on = [&](int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t begin = 0; begin < count; begin += grain) {
      try {
        const DefaultFloatMode mode;
        run_vectorised(body, begin, lesser(begin + grain, count));
      } catch (...) {  // an exception may not leave an OpenMP region
        if (!failed.test_and_set()) failure = std::current_exception();
      }
    }
  };
  const int threads = count > grain ? omp_get_max_threads() : 1;
  if (threads > 1 && is_forked()) {
    // libgomp would wait for its pool, whose threads stayed in the parent. A nested region starts threads of its own.
#pragma omp parallel num_threads(1)
    run_on(int(lesser(ceil_div(count, grain), threads)));
  } else {
    run_on(threads);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace falchion::detail::cpu
