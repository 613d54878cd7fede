// How the plain GEMM reads an integer weight.
#pragma once

#include "common/gemm/operand.hpp"

namespace falchion::detail::cpu {

/// The values of `count` rows, packed or not, to places `pitch` apart. There must be room for whole steps.
void decode_integer_rows(const OperandMatrix& matrix, int first, int count, float* values, int64_t pitch);

}  // namespace falchion::detail::cpu
