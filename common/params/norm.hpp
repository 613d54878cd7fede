// What the host tells the RMSNorm kernels: constants that they are compiled for, and arguments.
#pragma once

#include "common/params/walk.hpp"

namespace falchion::detail {

struct NormParams {
  Rows x;
  Rows weight;  ///< one row, or absent
  Rows out;     ///< unless it quantizes
  float eps;
  float weight_offset;
  bool adds = false;  ///< total = x + residual, and that is what is normalised
  bool quantizes = false;
  Rounding rounding = Rounding::kUp;
  Rows residual;
  Rows total;
  QuantizedRows quantized;

  /// A row of no width may still have a scale.
  [[nodiscard]] FALCHION_HOST_DEVICE bool is_empty() const { return x.count * (x.width + quantized.blocks) == 0; }
};

/// The types of a norm, forward or backward.
struct NormTypes {
  DType x;      ///< and of the result, and of the gradients of both
  DType total;  ///< of what is normalised: the residual's, or else x's
  DType weight;
  bool has_weight;
  RowAccess weight_access;  ///< often better than that of the rows

  bool operator==(const NormTypes&) const = default;
};

struct NormConfig {
  NormTypes types;
  bool adds;
  bool quantizes;
  Format format;
  Spread spread;

  bool operator==(const NormConfig&) const = default;
};

/// d_v is the gradient of v. Those from `d_total` on may be absent.
struct NormBackwardParams {
  Rows total;  ///< what was normalised
  Rows weight;
  Rows d_out;
  Rows d_x;
  Rows d_total;
  Rows d_residual;
  Rows d_weight;
  Rows partials;  ///< on a GPU: a row of FP32 for each CTA or cluster, which add up to d_weight
  float eps;
  float weight_offset;
};

struct NormBackwardConfig {
  NormTypes types;
  bool has_d_total;
  bool has_d_residual;
  bool has_d_weight;
  Spread spread;

  bool operator==(const NormBackwardConfig&) const = default;
};

/// The columns that one CTA sums over all the partial rows.
inline constexpr int kReduceColumns = 32;

}  // namespace falchion::detail
