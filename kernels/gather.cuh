// Puts tokens in the order of a weight's columns. A CTA takes a row.
#pragma once

#include "chunk.cuh"
#include "common/params/column_order.hpp"
#include "ptx/barrier.cuh"
#include "ptx/warp_mma.cuh"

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

/// A thread's vectors of one row. It writes them whole, which the padding of the order and of the result's rows allows.
template <class T>
class RowGatherer {
  static constexpr int kLength = 16 / sizeof(T);
  using Vector = Chunk<T, kLength>;
  using Indices = Chunk<uint32_t, kLength>;

 public:
  /// It asks for its first indices at once, and for the others a vector ahead, so that few tokens wait for memory only
  /// once.
  FALCHION_DEVICE RowGatherer(const int32_t* order, int width)
      : order_(reinterpret_cast<const Indices*>(order)), width_(width), next_(indices(int(threadIdx.x))) {}

  template <class Read>
  FALCHION_DEVICE void run(uint8_t* to, Read read) {
    constexpr T kNan = T(~0U);
    FALCHION_ROLLED
    for (int vector = int(threadIdx.x); vector * kLength < width_; vector += GatherParams::kThreads) {
      const Indices columns = next_;
      next_ = indices(vector + GatherParams::kThreads);
      Vector gathered{};
      FALCHION_UNROLL
      for (int i = 0; i < kLength; ++i) {
        const T element = columns.word[i] < uint32_t(width_) ? read(columns.word[i]) : kNan;
        gathered.word[i / Vector::kPerWord] |= uint32_t{element} << i % Vector::kPerWord * 16;
      }
      reinterpret_cast<Vector*>(to)[vector] = gathered;
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE Indices indices(int vector) const {
    return vector * kLength < width_ ? order_[vector] : Indices{};
  }

  const Indices* order_;
  int width_;
  Indices next_;
};

template <int Bytes>
FALCHION_DEVICE void gather_columns(const GatherParams& params) {
  using T = Unsigned<Bytes>;
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int64_t row = blockIdx.x;
  const int64_t matrix = params.groups.ends ? group_of_row(params.groups, row) : row / params.matrix_rows;
  if (matrix < 0) return;
  const int width = int(params.from.width);
  const uint8_t* const from = params.from.row(row);
  uint8_t* const to = params.to.row(row);
  RowGatherer<T> gatherer(params.order(matrix), width);
  if (!params.staged) {
    return gatherer.run(
        to, [&](uint32_t column) { return *reinterpret_cast<const T*>(from + column * params.from.column_stride); });
  }
  FALCHION_ROLLED
  for (int byte = 16 * int(threadIdx.x); byte < width * Bytes; byte += 16 * GatherParams::kThreads) {
    ptx::copy_async(ptx::shared_address(dynamic_shared) + byte, from + byte);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  gatherer.run(to, [&](uint32_t column) { return reinterpret_cast<const T*>(dynamic_shared)[column]; });
}

}  // namespace falchion::detail
