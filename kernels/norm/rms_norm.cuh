// RMSNorm. A row is read once and waits in registers for its sum of squares: in part of a warp when it is short, in
// a cluster of CTAs when it is long. Only a row that is too long even for that is read twice.
//
// Which thread holds which element depends on the width and type alone, so a row has the same bits in any batch and
// at any stride or alignment.
#pragma once

#include "chunk.cuh"
#include "norm/row_sum.cuh"

namespace falchion::detail::norm {

template <NormConfig C>
FALCHION_DEVICE void rms_norm(const NormParams& params) {
  using T = TypeOf<C.dtype>;
  constexpr int kLength = 16 / sizeof(T);
  constexpr int kChunkStride = C.threads * C.cluster * kLength;
  constexpr int kPassStride = C.chunks * kChunkStride;
  using Values = Chunk<T, kLength>;
  using Weights = Chunk<TypeOf<C.weight_dtype>, kLength>;

  __shared__ typename RowSum<C>::Shared shared;
  const RowSum<C> row_sum(shared);

  // Threads past the last row take part in the sum, with a row of no width.
  const int64_t row = int64_t{blockIdx.x / C.cluster} * C.rows + threadIdx.x / C.threads;
  const int64_t width = row < params.x.count ? params.x.width : 0;
  const int first_column = int(blockIdx.x % C.cluster * C.threads + threadIdx.x % C.threads) * kLength;
  const uint8_t* const x = params.x.row(row);
  uint8_t* const out = params.out.row(row);

  const auto for_each_pass = [&](auto visit) {
    if constexpr (C.streaming) {
      for (int64_t start = first_column; start < width; start += kPassStride) visit(start);
    } else {
      visit(first_column);
    }
  };
  Values held[C.chunks];
  const auto load = [&](int64_t start) {
    FALCHION_UNROLL
    for (int i = 0; i < C.chunks; ++i) {
      const int64_t column = start + i * kChunkStride;
      held[i] = column < width ? Values::template load<C.aligned>(params.x, x, column) : Values{};
    }
  };

  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  float squares = 0;
  for_each_pass([&](int64_t start) {
    load(start);
    FALCHION_UNROLL
    for (const Values& values : held) {
      float sum = 0;
      FALCHION_UNROLL
      for (int e = 0; e < kLength; ++e) sum = fmaf(values[e], values[e], sum);
      squares += sum;
    }
  });
  const float scale = 1.0F / sqrtf(row_sum(squares) / float(params.x.width) + params.eps);

  for_each_pass([&](int64_t start) {
    if constexpr (C.streaming) load(start);
    FALCHION_UNROLL
    for (int i = 0; i < C.chunks; ++i) {
      const int64_t column = start + i * kChunkStride;
      if (column >= width) continue;
      Weights weights{};
      if constexpr (C.has_weight)
        weights = Weights::template load<C.aligned>(params.weight, params.weight.data, column);
      const auto result = Values::from([&](int e) {
        return C.has_weight ? held[i][e] * scale * (weights[e] + params.weight_offset) : held[i][e] * scale;
      });
      result.template store<C.aligned>(params.out, out, column);
    }
  });
}

}  // namespace falchion::detail::norm
