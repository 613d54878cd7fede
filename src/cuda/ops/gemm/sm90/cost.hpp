// How long a plan takes, by a model fitted to timings of every plausible plan on an H100.
#pragma once

#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan);

/// A kernel before the product, which reads and writes so many bytes in all.
float predict_prepass_nanoseconds(float bytes);

}  // namespace falchion::detail::cuda
