// The rules of matrix products, and the checked form that every GEMM operator starts from.
#pragma once

#include <memory>

#include "common/gemm/groups.hpp"
#include "core/epilogue.hpp"
#include "core/operand.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

/// For each batch, a @ b.T into `out` or through the epilogue. If grouped, `a` is one matrix and `b` has one for each
/// group. A gated activation makes `out` half as wide as n().
struct GemmProblem {
  GemmOperand a;
  GemmOperand b;
  Rows out;
  Rows bias;  ///< one row, or one for each group, or absent
  /// Sums are FP32 or int32. A 16-bit type here rounds them once they are complete.
  DType accumulator;
  std::shared_ptr<const Epilogue> user_epilogue;  ///< if there is one, it does all the writing
  Activation activation = Activation::kNone;
  float swiglu_limit = kGptOssLimit;
  Precision precision = Precision::kExact;
  bool batch_invariant = false;
  std::optional<GroupOffsets> groups = std::nullopt;
  int token_copies = 1;  ///< among the rows of `a`, where a mixture of experts rounds each token only once

  [[nodiscard]] int64_t batches() const { return a.matrices; }
  [[nodiscard]] int64_t m() const { return a.rows; }
  [[nodiscard]] int64_t n() const { return b.rows; }
  [[nodiscard]] int64_t k() const { return a.columns; }
  [[nodiscard]] bool is_empty() const { return out.count == 0 || out.width == 0 || b.matrices == 0; }
  /// Its `accum` is what the global scales, the bias and the activation make of the sums.
  [[nodiscard]] Epilogue epilogue() const { return user_epilogue ? *user_epilogue : plain_epilogue(accumulator, out); }
};

/// Sets `a`, once `b` is there: an integer weight's values depend on the tokens' type.
void set_tokens(const Check& check, GemmProblem& problem, std::string_view name, const GemmOperand& tokens);

Precision parse_precision(const Check& check, std::string_view name);

struct GemmOptions {
  DType accumulator;
  Precision precision;
  const EpilogueSource* epilogue;  ///< may be null
  std::optional<TensorSpan> workspace;
};

/// For a (L, M, K), b (L, K, N) and out (L, M, N), or all three without L.
GemmProblem gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out, const GemmOptions& options);

/// For a (M, K), b (G, K, N) and out (M, N). The first and the last may have a leading 1.
GemmProblem grouped_gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out,
                                 const TensorSpan& offsets, const GemmOptions& options);

/// Checks all but the offsets' values.
GroupOffsets checked_groups(const Check& check, const TensorSpan& offsets, const GemmProblem& problem, Argument first);

/// Checks the values of offsets on the CPU. That waits until the problem runs: before then they may be unwritten or
/// fake.
void check_offsets(const Check& check, const GroupOffsets& groups);

/// Kernels count rows, columns and batches in 32 bits.
void check_size(const Check& check, const GemmProblem& problem);

}  // namespace falchion::detail
