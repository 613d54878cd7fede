// Tensors for questions about a call, which an engine asks before it has memory or knows the number of tokens.
#pragma once

#include "core/operand.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

/// Gives each tensor that has no data an address, which nothing may read. It is aligned as an allocation is, and clear
/// of all real memory and of the others. Options lose their workspace.
class Placeholders {
 public:
  TensorSpan operator()(TensorSpan tensor);
  std::optional<TensorSpan> operator()(const std::optional<TensorSpan>& tensor);
  QuantizedTensor operator()(QuantizedTensor q);
  PackedWeight operator()(PackedWeight w);
  AnyOperand operator()(const Operand& operand);
  Result operator()(const Result& result);
  RmsNormOptions operator()(RmsNormOptions options);
  LinearOptions operator()(LinearOptions options);
  MoeOptions operator()(MoeOptions options);

 private:
  uint64_t count_ = 0;
};

/// The M of tokens (M, K).
int64_t token_count(const Check& check, const AnyOperand& x);

// The first rows of a matrix that has passed its checks.
TensorSpan first_rows(TensorSpan tensor, int64_t rows);
QuantizedTensor first_rows(QuantizedTensor q, int64_t rows);
AnyOperand first_rows(const AnyOperand& operand, int64_t rows);

}  // namespace falchion::detail
