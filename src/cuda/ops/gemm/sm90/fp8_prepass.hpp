// Packed MX weights as FP8 in the workspace, with a scale for each row.
#pragma once

#include "common/gemm/operand.hpp"
#include "common/params/gemm.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// Only the GPU knows whether every row fits. So the product is launched on these weights and on the packed ones, and
/// all_fit() stops one of the two at once.
class Fp8Prepass {
 public:
  /// For one matrix.
  Fp8Prepass(const GemmOperand& packed, WorkspaceParts& workspace);

  [[nodiscard]] const GemmOperand& operand() const { return operand_; }
  [[nodiscard]] const int* all_fit() const { return params_.all_fit; }

  void prepare(const Queue& queue) const;

 private:
  GemmOperand operand_;
  Fp8PrepassParams params_{};
};

KernelSource fp8_prepass_source(const Format& format);

}  // namespace falchion::detail::cuda
