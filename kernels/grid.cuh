// The outer loop of kernels whose work is a flat list of independent items.
#pragma once

#include "common/params/quantize.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail {

/// Calls visit(item) for this thread's share of [0, count), once the previous kernel has ended.
template <class Visit>
FALCHION_DEVICE void for_each_item(int64_t count, Visit visit) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t stride = int64_t{gridDim.x} * kPlainThreads;
  for (int64_t item = int64_t{blockIdx.x} * kPlainThreads + threadIdx.x; item < count; item += stride) visit(item);
}

/// Calls visit(row, column) for this thread's share of a grid.
template <class Visit>
FALCHION_DEVICE void for_each_cell(int64_t rows, int64_t columns, Visit visit) {
  for_each_item(rows * columns, [&](int64_t item) { visit(item / columns, item % columns); });
}

}  // namespace falchion::detail
