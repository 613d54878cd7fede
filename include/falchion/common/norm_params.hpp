// What the host tells the RMSNorm kernel: constants that it is compiled for, and arguments.
#pragma once

#include "falchion/common/rows.hpp"

namespace falchion::detail {

struct NormParams {
  Rows x;
  Rows weight;  ///< one row, or absent
  Rows out;
  float eps;
  float weight_offset;

  [[nodiscard]] FALCHION_HOST_DEVICE bool is_empty() const { return x.count * x.width == 0; }
};

/// A row is cut into chunks of 16 bytes, which are dealt out to `threads * cluster` threads in turn.
struct NormConfig {
  DType dtype;
  DType weight_dtype;
  bool has_weight;
  bool aligned;    ///< every chunk is whole, and one vector access
  bool streaming;  ///< the row does not fit in registers, and is read twice
  int threads;     ///< per row and CTA: a power of two below 32, or a multiple of 32
  int chunks;      ///< that a thread holds at a time
  int rows;        ///< per CTA
  int cluster;     ///< CTAs per row

  bool operator==(const NormConfig&) const = default;
};

}  // namespace falchion::detail
