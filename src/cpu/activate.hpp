// What comes between a product's sums and its epilogue: global scales, bias and activation, each rounded to FP32.
#pragma once

#include "core/gemm.hpp"

namespace falchion::detail::cpu {

/// Rows of sums that belong to one matrix of each operand.
struct SumRows {
  Word* first;
  int64_t pitch;
  int count;
  int first_row;  ///< in the matrix of `a`
  int64_t group;  ///< which picks the bias's row
};

/// In place. A gated activation leaves its results in the first half of each row.
void activate(const GemmProblem& problem, const OperandMatrix& a, const OperandMatrix& b, const SumRows& sums);

}  // namespace falchion::detail::cpu
