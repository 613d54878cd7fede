// Puts tokens in the order of a weight's columns. A CTA takes a row.
#pragma once

#include "chunk.cuh"
#include "common/params/column_order.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail {

/// The first group that ends after the row, or -1. That reads offsets which decrease as the GEMMs do.
FALCHION_DEVICE int group_of_row(const GroupOffsets& groups, int64_t row) {
  for (int first = 0; first < groups.groups; first += 32) {
    const int group = first + int(threadIdx.x % 32);
    const uint32_t later = __ballot_sync(~0U, group < groups.groups && groups.ends[group * groups.stride] > row);
    if (later != 0) return first + __ffs(int(later)) - 1;
  }
  return -1;
}

/// Writes whole vectors, which the padding of the order and of the result's rows allows.
template <class T, class Read>
FALCHION_DEVICE void gather_row(const int32_t* order, int width, uint8_t* to, Read read) {
  using Vector = Chunk<T, 16 / sizeof(T)>;
  using Indices = Chunk<uint32_t, 16 / sizeof(T)>;
  constexpr int kLength = 16 / sizeof(T);
  constexpr T kNan = T(~0U);
  for (int vector = int(threadIdx.x); vector * kLength < width; vector += GatherParams::kThreads) {
    const Indices indices = reinterpret_cast<const Indices*>(order)[vector];
    Vector gathered{};
    FALCHION_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const T element = indices.word[i] < uint32_t(width) ? read(indices.word[i]) : kNan;
      gathered.word[i / Vector::kPerWord] |= uint32_t{element} << i % Vector::kPerWord * 16;
    }
    reinterpret_cast<Vector*>(to)[vector] = gathered;
  }
}

template <int Bytes>
FALCHION_DEVICE void gather_columns(const GatherParams& params) {
  using T = Unsigned<Bytes>;
  using Vector = Chunk<T, 16 / Bytes>;
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int64_t row = blockIdx.x;
  const int64_t matrix = params.groups.ends ? group_of_row(params.groups, row) : row / params.matrix_rows;
  if (matrix < 0) return;
  const int width = int(params.from.width);
  const uint8_t* const from = params.from.row(row);
  if (!params.staged) {
    return gather_row<T>(params.order(matrix), width, params.to.row(row), [&](uint32_t column) {
      return *reinterpret_cast<const T*>(from + column * params.from.column_stride);
    });
  }
  for (int vector = int(threadIdx.x); vector < width / (16 / Bytes); vector += GatherParams::kThreads) {
    reinterpret_cast<Vector*>(dynamic_shared)[vector] = reinterpret_cast<const Vector*>(from)[vector];
  }
  __syncthreads();
  gather_row<T>(params.order(matrix), width, params.to.row(row),
                [&](uint32_t column) { return reinterpret_cast<const T*>(dynamic_shared)[column]; });
}

}  // namespace falchion::detail
