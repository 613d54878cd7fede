// The rules of a mixture-of-experts layer, and the checked form that both back ends start from.
#pragma once

#include "common/params/moe.hpp"
#include "core/gemm.hpp"

namespace falchion::detail {

/// Route, two grouped products, combine. What lies in the workspace has no address yet.
struct MoeProblem {
  MoeParams params;
  GemmProblem gate_up;
  std::optional<RescaleParams> rescale;  ///< where the first product's result is wider than the second's tokens
  GemmProblem down;
};

struct MoeTensors {
  const TensorSpan& x;
  const AnyOperand& gate_up;
  const AnyOperand& down;
  const TensorSpan& expert_ids;
  const TensorSpan& expert_weights;
  const TensorSpan& out;
};

MoeProblem moe_problem(const MoeTensors& tensors, const MoeOptions& options);

/// For int32 offsets (G,) and a floating-point out (M, N).
UngroupedRows ungrouped_rows(const Check& check, const TensorSpan& offsets, const TensorSpan& out);

}  // namespace falchion::detail
