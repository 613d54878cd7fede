// Zeroes the rows of a grouped product's result that belong to no group. Usually there are none.
#pragma once

#include "common/params/moe.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::moe {

/// Each warp finds the first such row for itself, and then takes whole rows.
FALCHION_DEVICE void clear_ungrouped_rows(const UngroupedRows& params) {
  constexpr int kWarps = MoeParams::kThreads / 32;
  const Rows& out = params.out;
  const int lane = int(threadIdx.x % 32);
  const int element = bytes_of(out.dtype);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int first = __reduce_max_sync(ptx::kWholeWarp, params.largest_end(lane, 32));
  for (int64_t row = first + blockIdx.x * kWarps + threadIdx.x / 32; row < out.count; row += gridDim.x * kWarps) {
    uint8_t* const start = out.row(row);
    const bool in_vectors = out.column_stride == element && reinterpret_cast<uint64_t>(start) % sizeof(uint4) == 0;
    const int64_t vectors = in_vectors ? out.width * element / int{sizeof(uint4)} : 0;
    for (int64_t i = lane; i < vectors; i += 32) reinterpret_cast<uint4*>(start)[i] = {};
    for (int64_t column = vectors * int{sizeof(uint4)} / element + lane; column < out.width; column += 32) {
      auto* const halves = reinterpret_cast<uint16_t*>(start + column * out.column_stride);
      halves[0] = halves[element / 2 - 1] = 0;
    }
  }
}

}  // namespace falchion::detail::moe
