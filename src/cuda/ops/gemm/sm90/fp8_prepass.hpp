// Packed weights as FP8 in the workspace, with a scale for each row.
#pragma once

#include "common/gemm/operand.hpp"
#include "common/params/gemm.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

KernelSource fp8_prepass_source(const GemmSide& weights);

/// Room for a matrix or a stack of FP8 rows, as many and as wide as those of `like`, with an FP32 scale for each.
GemmOperand fp8_rows(const GemmOperand& like, DType element, WorkspaceParts& workspace);

/// Only the GPU knows whether every row fits FP8 exactly. So a product that must be exact is launched on these weights
/// and on the packed ones, and all_fit() stops one of the two at once.
class Fp8Prepass {
 public:
  /// For one matrix.
  Fp8Prepass(const GemmOperand& packed, WorkspaceParts& workspace);

  [[nodiscard]] const GemmOperand& operand() const { return operand_; }
  [[nodiscard]] const int* all_fit() const { return params_.all_fit; }

  [[nodiscard]] float bytes_moved() const { return float(params_.layout.bytes() + operand_.rows * params_.pitch); }
  [[nodiscard]] KernelSource source() const { return fp8_prepass_source(GemmSide::packed(params_.layout)); }

  void prepare(const Queue& queue) const;

 private:
  GemmOperand operand_;
  Fp8PrepassParams params_{};
};

}  // namespace falchion::detail::cuda
