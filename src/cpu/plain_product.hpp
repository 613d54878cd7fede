// Sums of products in plain loops, for operands of every kind. They are the oracle for the vector kernels and the
// GPU's.
#pragma once

#include <span>

#include "core/gemm.hpp"
#include "cpu/matrix.hpp"

namespace falchion::detail::cpu {

/// From `begin` up to `end`.
struct RowRange {
  int begin;
  int end;

  [[nodiscard]] int size() const { return end - begin; }
};

/// Holds a slab of a's rows, and multiplies it by b's. `T` is FP32, or unsigned for int32 sums, which wrap.
template <class T>
class PlainProduct {
 public:
  PlainProduct(const GemmProblem& problem, int most_rows);

  /// The slab becomes these rows of `a`. The first is an even one.
  void load(const OperandMatrix& a, RowRange rows);
  /// The same, for any rows of an operand that is not packed.
  void gather(const OperandMatrix& a, std::span<const int> rows);

  /// sums[i][j] = slab[i] . b[j], for i in `rows`. Each row of `sums` has room for whole groups of b's.
  void multiply(RowRange rows, const OperandMatrix& b, Matrix<Word>& sums) const {
    multiply(rows, b, {0, int(b.operand().rows)}, sums);
  }
  /// The same, for the j in `columns`, which start a group.
  void multiply(RowRange rows, const OperandMatrix& b, RowRange columns, Matrix<Word>& sums) const;

 private:
  Matrix<T> slab_;
};

}  // namespace falchion::detail::cpu
