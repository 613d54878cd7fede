// The choice of the type in which the portable GEMM multiplies.
#pragma once

#include "common/params/portable.hpp"
#include "core/gemm.hpp"

namespace falchion::detail::cuda {

/// The fastest route whose type holds every value that either factor can have. Nothing is rounded on the way to the
/// tensor cores; on the FP32 route an element times its scale is rounded once, as on the CPU.
ComputeType compute_type_for(const GemmProblem& problem);

/// Whether elements of this type need no conversion on the route.
bool is_stored_type(ComputeType compute_type, DType dtype);

}  // namespace falchion::detail::cuda
