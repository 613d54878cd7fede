// The Ampere GEMM's kernels, as source for the compiler.
#pragma once

#include "common/params/ampere.hpp"
#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

KernelSource ampere_source(const AmpereConfig& config);

}  // namespace falchion::detail::cuda
