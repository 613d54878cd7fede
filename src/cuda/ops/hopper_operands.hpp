// A problem's tensors as the Hopper GEMM reads and writes them. Whatever is not so already takes a detour through the
// workspace: tokens are copied, widened or moved onto one exponent for each span, and weights are copied or packed.
#pragma once

#include "core/gemm.hpp"
#include "core/strides.hpp"
#include "cuda/ops/family.hpp"
#include "cuda/ops/gemm_plan.hpp"
#include "falchion/common/gemm_params.hpp"

namespace falchion::detail::cuda {

/// Why no detour can bring the problem to the kernel, or null. It does not depend on the number of tokens.
const char* hopper_obstacle(const GemmProblem& problem);

class HopperOperand {
 public:
  enum class Pass : uint8_t { kNone, kCopy, kWiden, kAlign, kPack };

  /// `element` is the type that the pass writes.
  HopperOperand(const Factor& given, Pass pass, DType element, WorkspaceParts& workspace);

  /// Makes the matrices one, if the elements and scales allow.
  void flatten();

  void prepare(const Queue& queue) const;
  void add_kernels(std::vector<KernelSource>& sources) const;

  GemmSide side{};
  Stack data{};  ///< with K along its rows; if packed, only its address, matrices and their stride
  SideParams params{};

 private:
  void place_scales(WorkspaceParts& workspace);

  const Factor* given_;
  Pass pass_;
  bool copies_scales_ = false;
  float* scales_ = nullptr;  // in the workspace
};

/// How many tokens to take at a time, so that they and the packed weights fit in the size of one widened operand.
int64_t tokens_per_pass(const GemmProblem& problem);

/// The product of some of the tokens, from a multiple of 128 on, for a problem that takes several passes.
GemmProblem some_tokens(GemmProblem problem, int64_t first, int64_t count);

class HopperOperands {
 public:
  /// For a problem with no obstacle. Over a null workspace it only counts.
  HopperOperands(const GemmProblem& problem, WorkspaceParts& workspace);

  [[nodiscard]] GemmShape shape() const;

  /// What comes after the kernel.
  void finish(const Queue& queue) const;
  void add_kernels(std::vector<KernelSource>& sources) const;

  HopperOperand w;
  HopperOperand x;
  Stack out{};

 private:
  struct Passes;
  HopperOperands(const GemmProblem& problem, const Passes& passes, WorkspaceParts& workspace);

  const GemmProblem& problem_;
  bool copies_out_ = false;
};

}  // namespace falchion::detail::cuda
