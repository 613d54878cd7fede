// Adds up each token's experts, times their weights: in FP32, in the order of the slots, with one rounding.
#pragma once

#include "chunk.cuh"
#include "common/params/moe.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::moe {

/// A thread makes 16 bytes of the result. If `Aligned`, every row of that is a whole number of such vectors.
template <DType D, bool Aligned>
FALCHION_DEVICE void combine(const MoeParams& params) {
  using T = TypeOf<D>;
  constexpr int kLength = 16 / sizeof(T);
  using Values = Chunk<T, kLength>;
  using Wide = TypeOf<MoeParams::projected_type(D)>;
  using Projected = Chunk<Wide, kLength>;
  constexpr int kAtOnce = 4;  // slots, which share their trips to memory

  const int width = int(params.out.width);
  const uint32_t parts = ceil_div(width, kLength * MoeParams::kThreads);
  const int token = int(blockIdx.x / parts);
  const int column = int(blockIdx.x % parts * MoeParams::kThreads + threadIdx.x) * kLength;
  const int32_t* const positions = params.positions + token * params.top_k;
  const uint8_t* const weights = params.weights.row(token);
  const uint8_t* const projected = params.projected.data + column * int64_t{sizeof(Wide)};
  uint8_t* const out = params.out.row(token) + column * params.out.column_stride;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (column >= width) return;

  float sums[kLength] = {};
  FALCHION_ROLLED
  for (int first = 0; first < params.top_k; first += kAtOnce) {
    int position[kAtOnce];
    float weight[kAtOnce];
    Projected values[kAtOnce] = {};
    FALCHION_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      position[i] = first + i < params.top_k ? positions[first + i] : MoeParams::kSkipped;
    FALCHION_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (position[i] == MoeParams::kSkipped) continue;
      values[i] = *reinterpret_cast<const Projected*>(projected + position[i] * params.projected.level[0].stride);
    }
    FALCHION_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = lesser(first + i, params.top_k - 1);
      weight[i] = load_float(weights + choice * params.weights.column_stride, params.weights.dtype);
      if (params.weights_on_input) weight[i] = 1;
    }
    FALCHION_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (position[i] == MoeParams::kSkipped) continue;  // its weight may be NaN
      FALCHION_UNROLL
      for (int j = 0; j < kLength; ++j) sums[j] = fmaf(weight[i], values[i][j], sums[j]);
    }
  }

  const Values result = Values::from([&](int j) { return sums[j]; });
  if constexpr (Aligned) {
    *reinterpret_cast<Values*>(out) = result;
  } else {
    using Bits = Unsigned<sizeof(T)>;
    FALCHION_UNROLL
    for (int j = 0; j < kLength; ++j) {
      const auto bits = Bits(result.word[j / Values::kPerWord] >> j % Values::kPerWord * 16);
      if (column + j < width) *reinterpret_cast<Bits*>(out + j * params.out.column_stride) = bits;
    }
  }
}

}  // namespace falchion::detail::moe
