#include "cuda/ops/gemm/sm90/rounding.hpp"

#include "core/strides.hpp"
#include "cuda/ops/gemm/sm90/cost.hpp"
#include "cuda/ops/gemm/sm90/operand_plan.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {

std::vector<Fp8Rounding> fp8_roundings(const GemmProblem& p) {
  if (p.precision != Precision::kFp8 || !takes_fp8_tokens(p)) return {{}};
  const bool tokens = bytes_of(p.a.data.dtype) == 2;
  if (!tokens && bytes_of(OperandPlan(p).x_element) != 1) return {{}};
  // The choice may not depend on the number of tokens. Few of them lose nothing to FP8 weights' faster loop.
  if (p.batch_invariant) return {{.tokens = tokens && !is_block_scaled(p.b)}};

  std::vector<Fp8Rounding> roundings = {{}};
  if (tokens) roundings.push_back({.tokens = true});
  // A prepass would lose the infinities that E5M2 may hold.
  const bool one_matrix = p.b.matrices == 1 && !p.groups;
  if (p.b.is_packed && one_matrix && p.b.data.dtype != DType::kFloat8E5M2) roundings.push_back({tokens, true});
  return roundings;
}

RoundedOperands::RoundedOperands(const GemmProblem& given, Fp8Rounding rounding, WorkspaceParts& workspace)
    : problem_(given) {
  if (rounding.weights) problem_.b = weights_.emplace(given.b, workspace).operand();
  if (!rounding.tokens) return;
  // One scale for each row, which the epilogue applies. E4M3 has the range for a row's outliers.
  problem_.a = fp8_rows(given.a, DType::kFloat8E4M3FN, workspace);
  QuantizedRows rows = problem_.a.quantized_rows();
  rows.format = Format::kFp8Row;
  tokens_ = {{given.a.data, rows, Rounding::kUp}, false};
}

float RoundedOperands::predicted_microseconds() const {
  const auto elements = [](const GemmOperand& operand) { return float(operand.data.count * operand.columns); };
  return ((tokens_ ? predict_prepass_nanoseconds(3 * elements(problem_.a)) : 0) +
          (weights_ ? predict_prepass_nanoseconds(weights_->bytes_moved()) : 0)) /
         1e3F;
}

void RoundedOperands::prepare(const Machine& machine) const {
  // The tokens come last, so that the product finds them in the L2.
  if (weights_) weights_->prepare(*machine.queue());
  if (tokens_) quantize_family().plan(*tokens_, machine, {}, 0).plan->run();
}

void RoundedOperands::add_kernels(int sm, std::vector<KernelSource>& sources) const {
  if (weights_) sources.push_back(weights_->source());
  if (tokens_) std::ranges::move(quantize_family().kernels(*tokens_, 0, sm), std::back_inserter(sources));
}

}  // namespace falchion::detail::cuda
