// Each operation's rules, and the checked form of its arguments that both back ends start from.
#pragma once

#include "falchion/common/norm_params.hpp"
#include "falchion/common/packing.hpp"
#include "falchion/common/quantize_params.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

struct QuantizeProblem {
  QuantizeParams params;
  bool find_global_scale;
};

struct LinearProblem {
  Rows x;
  Rows out;
  Rows bias;          ///< one row, or absent
  Rows global_scale;  ///< one number for each weight row, or absent
  /// The weight, in one layout or the other.
  PackParams weight;
  bool is_packed;
};

NormParams rms_norm_problem(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options);
QuantizeProblem quantize_problem(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options);
QuantizeParams dequantize_problem(const QuantizedTensor& q, const TensorSpan& out);
PackParams pack_problem(const QuantizedTensor& q, const PackedWeight& out);
PackParams unpack_problem(const PackedWeight& w, const QuantizedTensor& out);
LinearProblem linear_problem(const TensorSpan& x, const Weight& w, const TensorSpan& out, const LinearOptions& options);

}  // namespace falchion::detail
