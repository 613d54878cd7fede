// The rules of a mixture-of-experts layer, and the checked form that both back ends start from.
#pragma once

#include "common/params/moe.hpp"
#include "core/gemm.hpp"

namespace falchion::detail {

/// Route, two grouped products, combine. What lies in the workspace has no address yet.
struct MoeProblem {
  MoeParams params;
  GemmProblem gate_up;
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

/// The id of a slot on the CPU: an expert's, or MoeParams::kSkipped. Any other is an error.
int checked_id(const MoeParams& params, int slot);

}  // namespace falchion::detail
