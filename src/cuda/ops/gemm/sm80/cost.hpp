// How long the Ampere GEMM takes.
#pragma once

#include "cuda/ops/gemm/sm80/plan.hpp"

namespace falchion::detail::cuda {

float predict_microseconds(const AmpereShape& shape, const AmpereSchedule& schedule, const Machine& machine);

}  // namespace falchion::detail::cuda
