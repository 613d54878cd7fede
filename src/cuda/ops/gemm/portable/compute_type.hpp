// The choice of the type in which the portable GEMM multiplies.
#pragma once

#include "common/params/portable.hpp"
#include "core/gemm.hpp"

namespace falchion::detail::cuda {

/// The fastest type that holds every value that either operand can have. Nothing is rounded on the way to the
/// tensor cores; in FP32 an element times its scale is rounded once, as on the CPU.
ComputeType compute_type_for(const GemmProblem& problem);

/// Whether elements of this type need no conversion to the compute type.
bool is_stored_type(ComputeType compute_type, DType dtype);

}  // namespace falchion::detail::cuda
