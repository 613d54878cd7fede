// NVIDIA's run-time compiler. It needs no GPU and no driver.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace falchion::detail::cuda {

struct Compiler {
  std::string path;
  int major;
  int minor;
  /// As "13.0-109396528". The library's size tells patch releases apart.
  std::string identity;
};

struct Cubin {
  std::string image;
  std::string log;  ///< with ptxas's report on registers, spills and lost performance
};

/// Libraries to try before the system's own, such as those of NVIDIA's pip packages. Call this before compiler().
void suggest_compilers(std::vector<std::string> paths);

/// Whether FALCHION_NO_COMPILE is 1. NVRTC then never loads: whatever needs it throws.
bool compiling_is_forbidden();

/// A driver loads code from any compiler of its own major version or an earlier one.
int newest_loadable_major();

/// Loads NVRTC on first use: FALCHION_NVRTC if that is set, and otherwise the first that the driver is new enough for.
const Compiler& compiler();

/// Throws unless there is a compiler, and it knows this compute capability.
void require_compiler_for(int sm);

/// `source` may include the embedded files.
Cubin run_compiler(const std::string& source, std::span<const std::string> options);

}  // namespace falchion::detail::cuda
