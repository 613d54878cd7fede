// Packed MX weights as FP8 in the workspace, with a scale for each row.
#pragma once

#include "common/gemm/operand.hpp"
#include "common/params/gemm.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// Only the GPU knows whether every row folds. So the product is launched on these weights and on the packed ones, and
/// all_fold() stops one of the two at once.
class PrefoldedWeights {
 public:
  /// For one matrix.
  PrefoldedWeights(const Factor& packed, WorkspaceParts& workspace);

  [[nodiscard]] const Factor& factor() const { return factor_; }
  [[nodiscard]] const int* all_fold() const { return params_.all_fold; }

  void prepare(const Queue& queue) const;

 private:
  Factor factor_;
  PrefoldParams params_{};
};

KernelSource prefold_source(const Format& format);

}  // namespace falchion::detail::cuda
