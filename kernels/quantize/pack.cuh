// Between the ecosystem's layout and the packed one.
#pragma once

#include "common/formats/integer_packing.hpp"
#include "grid.cuh"

namespace falchion::detail::quantize {

/// Each warp's lanes are those of a warp of the GEMM, so its stores are contiguous.
template <Format F>
FALCHION_DEVICE void pack(const PackParams& params) {
  __shared__ int tops[2 * kPackPairs];
  __shared__ int bottoms[2 * kPackPairs];
  const int thread = int(threadIdx.x);
  const int pair = thread / 4 % kPackPairs;
  const Packer<F> rows(params, int64_t{blockIdx.x} * kPackPairs + pair);
  ScaleRange ranges[2];
  if (thread < 2 * kPackPairs) {
    tops[thread] = ranges[0].top;
    bottoms[thread] = ranges[0].bottom;
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int steps = int(params.layout.steps());
  FALCHION_ROLLED
  for (int step = thread / 32; step < steps; step += kPackThreads / 32) rows.pack(step, thread % 4, ranges);
  FALCHION_UNROLL
  for (int row = 0; row < 2; ++row) {
    atomicMax(&tops[2 * pair + row], ranges[row].top);
    atomicMin(&bottoms[2 * pair + row], ranges[row].bottom);
  }
  __syncthreads();
  const int row = thread % 4;
  if (thread < 32 && row < 2) rows.record(row, {tops[2 * pair + row], bottoms[2 * pair + row]});
}

template <Format F>
FALCHION_DEVICE void unpack(const PackParams& params) {
  for_each_cell(params.row_pairs(), 4 * params.steps_to_unpack(),
                [&](int64_t pair, int64_t i) { Packer<F>(params, pair).unpack(int(i / 4), int(i % 4)); });
}

template <Format F>
FALCHION_DEVICE void pack_scales(const QuantizedCopy& params) {
  for_each_cell(params.bands(), params.to.blocks,
                [&](int64_t band, int64_t block) { params.copy_scale<F>(band, block); });
}

}  // namespace falchion::detail::quantize
