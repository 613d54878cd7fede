// The rules of matrix products, and the checked form that every GEMM operator starts from.
#pragma once

#include <memory>

#include "core/epilogue.hpp"
#include "core/factor.hpp"
#include "falchion/common/groups.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

/// For each batch, a @ b.T into `out` or through the epilogue. If grouped, `a` is one matrix and `b` has one for each
/// group. A gated activation makes `out` half as wide as n().
struct GemmProblem {
  Factor a;
  Factor b;
  Rows out;
  Rows bias;  ///< one row, or one for each group, or absent
  /// Sums are FP32 or int32. A 16-bit type here rounds them once they are complete.
  DType accumulator;
  std::shared_ptr<const Epilogue> user_epilogue;  ///< if there is one, it does all the writing
  Activation activation = Activation::kNone;
  Precision precision = Precision::kExact;
  bool batch_invariant = false;
  std::optional<GroupOffsets> groups = std::nullopt;

  [[nodiscard]] int64_t batches() const { return a.matrices; }
  [[nodiscard]] int64_t m() const { return a.rows; }
  [[nodiscard]] int64_t n() const { return b.rows; }
  [[nodiscard]] int64_t k() const { return a.columns; }
  [[nodiscard]] bool is_empty() const { return out.count == 0 || out.width == 0; }
  [[nodiscard]] Epilogue epilogue() const {
    return user_epilogue ? *user_epilogue : plain_epilogue(accumulator, bias, out);
  }
};

/// For a (L, M, K), b (L, K, N) and out (L, M, N), or all three without L. `epilogue` may be null.
GemmProblem gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out, DType accumulator,
                         const EpilogueSource* epilogue, const std::optional<TensorSpan>& workspace);

GemmProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& out,
                           const LinearOptions& options);

}  // namespace falchion::detail
