// The rules of the linear layers, which turn them into matrix products.
#pragma once

#include "core/gemm.hpp"
#include "core/problems.hpp"

namespace falchion::detail {

/// A product into rows of the workspace, which are then quantized. Those rows have no address yet.
struct QuantizedLinearProblem {
  GemmProblem product;
  QuantizeProblem quantize;
};

Activation parse_activation(const Check& check, std::string_view name);

/// A layer's weight, (N, K) or if grouped (G, N, K), with its bias and activation: a product that lacks `a` and `out`.
struct Projection {
  std::string_view weight_name;
  const AnyOperand& weight;
  std::string_view bias_name;
  const std::optional<TensorSpan>& bias;
  Activation activation;
  bool grouped;
};

/// The result's `out` has only its width.
GemmProblem checked_projection(const Check& check, const Projection& projection, Argument first);

GemmProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& out,
                           const LinearOptions& options);

QuantizedLinearProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const QuantizedTensor& out,
                                      const LinearOptions& options);

GemmProblem grouped_linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& offsets,
                                   const TensorSpan& out, const LinearOptions& options);

}  // namespace falchion::detail
