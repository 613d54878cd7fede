// How rows are shared out among threads, for the kernels that hold a whole row.
#pragma once

#include <string>

#include "common/params/walk.hpp"
#include "cuda/ops/machine.hpp"

namespace falchion::detail::cuda {

inline constexpr int kVectorBytes = 16;

/// The best that `rows` allow, to chunks of `length` elements. An absent tensor allows anything.
RowAccess access_to(const Rows& rows, int length);
/// The same for the codes of `length` elements.
RowAccess access_to(const QuantizedRows& q, int length);

/// The best that all of several tensors allow.
template <class... Tensors>
RowAccess common_access(int length, const Tensors&... tensors) {
  RowAccess access = RowAccess::kAligned;
  ((access = greater(access, access_to(tensors, length))), ...);
  return access;
}

/// What a kernel's registers allow, and what suits it.
struct SpreadLimits {
  int usual_chunks;
  int most_chunks;
  int smallest_cta;
  bool persistent = false;  ///< its CTAs stay, so all clusters must find room at once
};

inline constexpr SpreadLimits kForwardLimits{.usual_chunks = 4, .most_chunks = 8, .smallest_cta = 128};

/// For rows of this width and type. The batch has no say, so that it cannot change a row's bits.
Spread spread_of(int64_t width, DType dtype, RowAccess access, const Machine& machine,
                 const SpreadLimits& limits = kForwardLimits);

inline int chunk_length(DType dtype) { return kVectorBytes / bytes_of(dtype); }

/// A CTA or cluster for each `spread.rows` rows.
inline Grid grid_of(const Spread& spread, int64_t rows) {
  return {ceil_div(rows, spread.rows) * spread.cluster, spread.cluster};
}

/// For kernels' names.
std::string label(RowAccess access);
std::string label(const Spread& spread);

}  // namespace falchion::detail::cuda
