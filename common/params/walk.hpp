// How the kernels that stream rows through registers share them out among threads.
#pragma once

#include "common/formats/rows.hpp"

namespace falchion::detail {

/// What all the rows of a call allow. It changes how values move, and never which thread gets them.
enum class RowAccess : uint8_t {
  kAligned,  ///< every chunk is whole, and one vector
  kRagged,   ///< the same, but for the last of a row
  kShifted,  ///< rows are contiguous, and start and end anywhere: a chunk is cut out of two vectors
  kStrided,  ///< elements move one by one
};

/// A thread's path along a row: `chunks` runs of `length` elements, `stride` columns apart.
struct Walk {
  RowAccess access;
  int length;
  int chunks;
  int stride;
  int lanes;  ///< neighbours in a warp whose chunks are adjacent: a power of two

  bool operator==(const Walk&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int columns() const { return chunks * stride; }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Walk with(RowAccess other) const {
    return {other, length, chunks, stride, lanes};
  }

  /// The same path through a row that holds several columns in each byte.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Walk in_bytes(int columns_per_byte) const {
    return {access, length / columns_per_byte, chunks, stride / columns_per_byte, lanes};
  }
};

/// A whole row among a team of `threads * cluster` threads, to which its chunks are dealt out in turn.
struct Spread {
  RowAccess access;
  int length;      ///< of a chunk
  int chunks;      ///< that a thread holds at a time
  int threads;     ///< per row and CTA: a power of two below 32, or a multiple of 32
  int rows;        ///< per CTA
  int cluster;     ///< CTAs per row
  bool streaming;  ///< the row does not fit in registers, and each sweep over it reads it again

  bool operator==(const Spread&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Walk walk() const {
    return {access, length, chunks, threads * cluster * length, lesser(threads, 32)};
  }
};

}  // namespace falchion::detail
