// Which problems the Ampere GEMM takes, and their tensors as it reads and writes them: in place or in the workspace.
#pragma once

#include "common/params/ampere.hpp"
#include "core/gemm.hpp"
#include "core/strides.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// Why it does not take the problem, or null. That depends neither on the number of tokens nor on where they lie.
Refusal<GemmProblem> ampere_refusal(const GemmProblem& problem);

class AmpereOperands {
 public:
  /// For a problem that is not refused. Over a null workspace it only counts.
  AmpereOperands(const GemmProblem& problem, WorkspaceParts& workspace);

  [[nodiscard]] GemmSide weights() const;
  /// All but the schedule's.
  [[nodiscard]] AmpereParams params() const;

  /// What comes before the kernel, and after.
  void prepare(const Queue& queue) const;
  void finish(const Queue& queue) const;
  void add_kernels(std::vector<KernelSource>& sources) const;

 private:
  const GemmProblem& problem_;
  // Each is in the workspace if the kernel cannot use what was given.
  std::optional<uint8_t*> tokens_;
  std::optional<uint8_t*> results_;
  std::optional<uint8_t*> weights_;
  std::optional<uint8_t*> packed_;
  std::optional<float*> scales_;
};

}  // namespace falchion::detail::cuda
