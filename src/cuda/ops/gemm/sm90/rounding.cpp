#include "cuda/ops/gemm/sm90/rounding.hpp"

#include "core/strides.hpp"
#include "cuda/ops/gemm/sm90/cost.hpp"
#include "cuda/ops/gemm/sm90/operand_plan.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {

std::vector<Fp8Rounding> fp8_roundings(const GemmProblem& p) {
  const bool tokens = bytes_of(p.a.data.dtype) == 2;
  const bool has_fp8_tokens = is_fp8(p.a) || is_mx(p.a);
  if (p.precision != Precision::kFp8 || !(tokens || has_fp8_tokens)) return {{}};
  // The choice may not depend on the number of tokens. Few of them lose little to a prepass beside FP8 weights.
  if (p.batch_invariant) return {{.tokens = tokens && is_fp8(p.b)}};

  std::vector<Fp8Rounding> roundings = {{}};
  // NVFP4 takes so many instructions to round that in the main loop it is no faster than in 16 bits, on any tile.
  if (tokens && (is_fp8(p.b) || is_mx(p.b) || p.b.has_integer_format())) roundings.push_back({.tokens = true});
  // A prepass would lose the infinities that E5M2 may hold.
  const bool one_matrix = p.b.matrices == 1 && !p.groups;
  if (p.b.is_packed && one_matrix && p.b.data.dtype != DType::kFloat8E5M2) roundings.push_back({tokens, true});
  return roundings;
}

std::vector<Fp8Rounding> useful_roundings(const GemmProblem& p) {
  constexpr int kFewestTokens = 32;  // fewer wait for the weights' bytes, however fast they are multiplied
  std::vector<Fp8Rounding> roundings = fp8_roundings(p);
  if (p.out.count < kFewestTokens) roundings.resize(1);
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

float RoundedOperands::predicted_microseconds(const GemmMachine& machine) const {
  const auto elements = float(problem_.a.data.count * problem_.k()) / float(problem_.token_copies);
  return predict_nanoseconds({tokens_ ? 3 * elements : 0, weights_ ? weights_->bytes_moved() : 0}, machine) / 1e3F;
}

void RoundedOperands::round_weights(const Machine& machine) const {
  if (weights_) weights_->prepare(*machine.queue());
}

void RoundedOperands::round_tokens(const Machine& machine) const {
  if (tokens_) quantize_family().plan(*tokens_, machine, {}, 0).plan->run();
}

void RoundedOperands::add_kernels(int sm, std::vector<KernelSource>& sources) const {
  if (weights_) sources.push_back(weights_->source());
  if (tokens_) std::ranges::move(quantize_family().kernels(*tokens_, 0, sm), std::back_inserter(sources));
}

}  // namespace falchion::detail::cuda
