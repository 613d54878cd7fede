// How long a plan takes, by a model fitted to timings of every plausible plan.
#pragma once

#include "cuda/ops/gemm/sm90/cost_model.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan,
                          const CostModel& model = {});

/// What the kernels that round operands to FP8 read and write. Zero where there is none.
struct PrepassBytes {
  float tokens = 0;
  float weights = 0;
};

float predict_nanoseconds(PrepassBytes bytes, const GemmMachine& machine, const CostModel& model = {});

}  // namespace falchion::detail::cuda
