// The Hopper GEMM's arguments for one launch.
#pragma once

#include "cuda/ops/gemm/sm90/operands.hpp"

namespace falchion::detail::cuda {

/// All but the gate and stream-K's part.
GemmParams params_for(const GemmProblem& problem, const HopperOperands& operands, const GemmPlan& plan);

/// Over a null workspace it only counts.
StreamParams stream_params(const GemmPlan& plan, WorkspaceParts& workspace);

/// See StreamParams::password.
uint64_t stream_password();

}  // namespace falchion::detail::cuda
