// All that an operation may launch on a GPU of compute capability `sm`, with any number of tokens.
#pragma once

#include <algorithm>

#include "api/registry.hpp"
#include "core/linear.hpp"

namespace falchion::detail {

template <class Problem>
std::vector<cuda::KernelSource> kernels_of(const Check& check, const Problem& problem, int sm) {
  return Dispatch(check, problem, Device::cuda(0)).kernels(sm);
}

inline std::vector<cuda::KernelSource> kernels_of(const Check& check, const QuantizedLinearProblem& problem, int sm) {
  std::vector<cuda::KernelSource> sources = kernels_of(check, problem.product, sm);
  std::ranges::move(kernels_of(check, problem.quantize, sm), std::back_inserter(sources));
  return sources;
}

inline std::vector<cuda::KernelSource> kernels_of(const Check& check, const MoeProblem& problem, int sm) {
  std::vector<cuda::KernelSource> sources = cuda::moe_kernels(problem);
  for (const GemmProblem* product : {&problem.gate_up, &problem.down}) {
    std::ranges::move(kernels_of(check, *product, sm), std::back_inserter(sources));
  }
  return sources;
}

}  // namespace falchion::detail
