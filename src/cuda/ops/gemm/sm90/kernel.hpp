// The Hopper GEMM's kernels, as source for the compiler.
#pragma once

#include <vector>

#include "common/params/gemm.hpp"
#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

struct HopperKernel {
  GemmConfig config;
  std::vector<Instruction> program;  ///< for GemmStore::kProgram

  bool operator==(const HopperKernel&) const = default;
};

KernelSource hopper_source(const HopperKernel& kernel);

/// As device source spells it.
std::string literal(const GemmSide& side);

}  // namespace falchion::detail::cuda
