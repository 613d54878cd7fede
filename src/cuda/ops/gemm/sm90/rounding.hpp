// What precision "fp8" allows: operands that are rounded to FP8 in the workspace, and the product of those.
#pragma once

#include <optional>
#include <vector>

#include "core/gemm.hpp"
#include "core/problems.hpp"
#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

/// Which operands a prepass rounds. Where it rounds only the tokens, packed weights become FP8 in the main loop.
struct Fp8Rounding {
  bool tokens = false;
  bool weights = false;

  explicit operator bool() const { return tokens || weights; }
};

/// The ways in which a problem may run with some number of tokens, the one with least rounding first.
std::vector<Fp8Rounding> fp8_roundings(const GemmProblem& problem);

/// Those that may pay with the tokens that it has.
std::vector<Fp8Rounding> useful_roundings(const GemmProblem& problem);

class RoundedOperands {
 public:
  RoundedOperands(const GemmProblem& given, Fp8Rounding rounding, WorkspaceParts& workspace);

  /// The same product, of the rounded operands.
  [[nodiscard]] const GemmProblem& problem() const { return problem_; }
  /// Null if they are not rounded.
  [[nodiscard]] const QuantizedRows* tokens() const { return tokens_ ? &tokens_->params.quantized : nullptr; }
  [[nodiscard]] float predicted_microseconds(const GemmMachine& machine) const;

  void round_weights(const Machine& machine) const;
  void round_tokens(const Machine& machine) const;
  void add_kernels(int sm, std::vector<KernelSource>& sources) const;

 private:
  GemmProblem problem_;
  std::optional<QuantizeProblem> tokens_;
  std::optional<Fp8Prepass> weights_;
};

}  // namespace falchion::detail::cuda
