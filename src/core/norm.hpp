// The rules of the norms and of their gradients, and the checked forms that both back ends start from.
#pragma once

#include "common/params/norm.hpp"
#include "core/check.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

/// Both norms' tensors, by reference. A norm has one of `out` and `quantized`, and both or neither of the last two.
struct NormTensors {
  const TensorSpan& x;
  const TensorSpan* out;
  const QuantizedTensor* quantized;
  const TensorSpan* residual = nullptr;
  const TensorSpan* total = nullptr;

  [[nodiscard]] Check check() const { return Check(residual ? "add_rms_norm" : "rms_norm"); }
};

NormParams norm_problem(const NormTensors& tensors, const RmsNormOptions& options);

/// For either norm: `input` is what it normalised.
NormBackwardParams norm_backward_problem(const Check& check, Argument input, const TensorSpan& d_out,
                                         const std::optional<TensorSpan>& d_total, const NormGradients& gradients,
                                         const RmsNormOptions& options);

}  // namespace falchion::detail
