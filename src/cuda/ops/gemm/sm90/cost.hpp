// How long a plan takes, by a model fitted to timings of every plausible plan on an H100.
#pragma once

#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan);

}  // namespace falchion::detail::cuda
