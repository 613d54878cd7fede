// The grids of kernels whose CTAs have kPlainThreads.
#pragma once

#include "common/params/quantize.hpp"
#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

/// For a kernel that loops over a flat list of items.
template <class Config, class Params>
void launch_items(const Queue& queue, KernelSource (*source)(const Config&), const Config& config, int64_t items,
                  const Params& params) {
  constexpr int64_t kMostCtas = 1 << 24;
  if (items == 0) return;
  kernel_for(queue, config, source).launch(queue, {lesser(ceil_div(items, kPlainThreads), kMostCtas)}, params);
}

/// For a kernel that takes rows in strips.
inline int64_t strip_ctas(const Walk& walk, const Rows& rows) {
  return ceil_div(rows.count * ceil_div(rows.width, walk.columns()) * walk.lanes, kPlainThreads);
}

}  // namespace falchion::detail::cuda
