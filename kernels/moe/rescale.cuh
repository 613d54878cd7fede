// Narrows the activations between an FP16 expert's two products. The second multiplies each row's scale back in.
#pragma once

#include "chunk.cuh"
#include "common/params/moe.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::moe {

/// A CTA for each row, which it reads twice: the second time from the cache.
FALCHION_DEVICE void rescale(const RescaleParams& params) {
  constexpr int kLength = 4;
  using From = Chunk<float, kLength>;
  using To = Chunk<Float16, kLength>;
  __shared__ uint32_t peaks[MoeParams::kThreads / 32];
  const int row = int(blockIdx.x);
  const int width = int(params.from.width);
  const auto* const from = reinterpret_cast<const From*>(params.from.data + row * params.from.level[0].stride);
  auto* const to = reinterpret_cast<To*>(params.to.data + row * params.to.level[0].stride);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= params.rows()) {
    if (threadIdx.x == 0) params.scales[row] = 1;  // the last group's tile reads it, and drops the result
    return;
  }

  uint32_t peak = 0;
  for (int i = int(threadIdx.x); i * kLength < width; i += MoeParams::kThreads) {
    const From values = from[i];
    FALCHION_UNROLL
    for (int j = 0; j < kLength; ++j) {
      if (i * kLength + j < width) peak = greater(peak, magnitude_bits(values[j]));
    }
  }
  peak = __reduce_max_sync(ptx::kWholeWarp, peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  FALCHION_UNROLL
  for (const uint32_t each : peaks) peak = greater(peak, each);

  const int exponent = RescaleParams::exponent_for(peak);
  if (threadIdx.x == 0) params.scales[row] = power_of_two(exponent);
  for (int i = int(threadIdx.x); i * kLength < width; i += MoeParams::kThreads) {
    const From values = from[i];
    to[i] = To::from([&](int j) { return values[j] * power_of_two(-exponent); });
  }
}

}  // namespace falchion::detail::moe
