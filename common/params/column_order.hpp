// What the host tells the pass that puts tokens in the order of a weight's columns.
#pragma once

#include "common/formats/rows.hpp"
#include "common/gemm/groups.hpp"

namespace falchion::detail {

/// Column i of a row of `to` is column order[i] of that row of `from`, with the order of the matrix that the row meets.
struct GatherParams {
  static constexpr int kThreads = 512;
  /// A row of at most this size goes through shared memory, which serves scattered reads far faster than the L1 does.
  static constexpr int kMostStagedBytes = 96 << 10;

  Rows from;
  Rows to;                ///< on a pitch of 16 bytes
  const uint8_t* orders;  ///< the first matrix's
  int64_t matrix_stride;  ///< in bytes
  int64_t matrix_rows;    ///< that meet each matrix, unless there are groups
  GroupOffsets groups;    ///< none if it has no ends
  bool staged;

  [[nodiscard]] FALCHION_HOST_DEVICE const int32_t* order(int64_t matrix) const {
    return reinterpret_cast<const int32_t*>(orders + matrix * matrix_stride);
  }
};

}  // namespace falchion::detail
