// A problem's tensors as the Hopper GEMM reads and writes them, in place or in the workspace.
#pragma once

#include "common/params/gemm.hpp"
#include "core/gemm.hpp"
#include "core/strides.hpp"
#include "cuda/ops/family.hpp"
#include "cuda/ops/gemm/sm90/operand_plan.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

class HopperOperand {
 public:
  /// `element` is the type that the prepass writes.
  HopperOperand(const GemmOperand& given, Prepass prepass, DType element, WorkspaceParts& workspace);

  /// Makes the matrices one, if the elements and scales allow.
  void flatten();

  void prepare(const Queue& queue) const;
  void add_kernels(std::vector<KernelSource>& sources) const;

  GemmSide side{};
  Stack data{};  ///< with K along its rows; if packed, only its address, matrices and their stride
  SideParams params{};

 private:
  void place_scales(WorkspaceParts& workspace);

  const GemmOperand* given_;
  Prepass prepass_;
  bool copies_scales_ = false;
  float* scales_ = nullptr;  // in the workspace
};

class HopperOperands {
 public:
  /// Over a null workspace it only counts.
  HopperOperands(const GemmProblem& problem, const OperandPlan& operand_plan, WorkspaceParts& workspace);

  [[nodiscard]] GemmShape shape() const;

  /// What comes after the kernel.
  void finish(const Queue& queue) const;
  void add_kernels(std::vector<KernelSource>& sources) const;

  HopperOperand w;
  HopperOperand x;
  Stack out{};

 private:
  const GemmProblem& problem_;
  bool copies_out_ = false;
};

}  // namespace falchion::detail::cuda
