// An epilogue's reductions on a GPU. The GEMM writes partial results, and a kernel for each combines them in order.
#pragma once

#include "common/params/portable.hpp"
#include "core/gemm.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// A problem's epilogue, with each reduction pointed at its partial results in the workspace.
class PlacedEpilogue : public Epilogue {
 public:
  /// For patches of so many rows.
  PlacedEpilogue(const GemmProblem& problem, int patch_rows, WorkspaceParts& workspace);

  void finish(const Queue& queue) const;

 private:
  std::vector<std::pair<Instruction, ReduceParams>> reductions_;
};

/// Only the instruction's operation and type count.
KernelSource reduce_source(const Instruction& reduction);
void add_reduce_kernels(const std::vector<Instruction>& program, std::vector<KernelSource>& sources);

}  // namespace falchion::detail::cuda
