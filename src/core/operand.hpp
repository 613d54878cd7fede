// The rules for the operands of a matrix product.
#pragma once

#include <variant>

#include "common/gemm/operand.hpp"
#include "core/check.hpp"
#include "falchion/quantized.hpp"

namespace falchion::detail {

/// Elements and scales of any types, under any block shape.
struct ScaledSpan {
  TensorSpan data;
  TensorSpan scale;
  Dims block;  ///< (matrices, rows, columns along K); leading ones may be left out
  bool swizzled;
};

using AnyOperand = std::variant<TensorSpan, ScaledSpan, QuantizedTensor, PackedWeight>;

/// Which axis of a dense or scaled operand is K. A quantized or packed one always has it last.
enum class KAxis : uint8_t { kLast, kSecondLast };

struct CheckedOperand {
  GemmOperand operand;
  Dims shape;  ///< logical, with K last
};

/// The tensor that holds the elements.
const TensorSpan& storage_of(const AnyOperand& given);

/// Checks an operand, which must be on the same device as `first`.
CheckedOperand checked_operand(const Check& check, std::string_view name, const AnyOperand& given, KAxis k_axis,
                               Argument first);

/// Checks that `written` overlaps no part of the operand.
void check_disjoint(const Check& check, Argument written, std::string_view name, const AnyOperand& given);

/// The same bytes as a QuantizedTensor, if some format describes them.
QuantizedTensor as_quantized(const Check& check, std::string_view name, const AnyOperand& given);

/// How many scales an operand of shape (rows, K) or (L, rows, K) has, padding included.
int64_t scale_count(const Check& check, const Dims& shape, const Dims& block, bool swizzled);

/// `tensor` with the shape and strides of its elements. They differ from its own where a byte holds two.
TensorSpan in_elements(const Check& check, Argument argument);

}  // namespace falchion::detail
