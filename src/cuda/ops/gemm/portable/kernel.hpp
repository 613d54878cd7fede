// The portable GEMM's kernels, as source for the compiler.
#pragma once

#include <vector>

#include "common/params/portable.hpp"
#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

// {rows, columns, warps down, warps across}
inline constexpr PortableTile kPortableTiles[] = {{128, 128, 2, 4}, {64, 64, 2, 2}, {16, 64, 1, 4}};

/// Where cp.async brings both operands, the registers that would widen them can hold sums. Four warps then do the work
/// of eight with a third less reading of shared memory, and two such CTAs share an SM.
constexpr PortableConfig with_fewest_warps(PortableConfig config) {
  if (config.a.access == Access::kAsync && config.b.access == Access::kAsync &&
      config.compute_type != ComputeType::kFloat32) {
    config.tile.warps_across = 4 / config.tile.warps_down;
  }
  return config;
}

struct PortableKernel {
  PortableConfig config;
  std::vector<Instruction> program;

  bool operator==(const PortableKernel&) const = default;
};

KernelSource portable_source(const PortableKernel& kernel);

}  // namespace falchion::detail::cuda
