// Which problems the Hopper GEMM takes, and what must happen to their operands first.
#pragma once

#include "common/gemm/config.hpp"
#include "core/gemm.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// Why no prepass can bring the problem to the kernel, or null. It does not depend on the number of tokens.
Refusal<GemmProblem> hopper_refusal(const GemmProblem& problem);

/// What an operand goes through on its way into the workspace.
enum class Prepass : uint8_t {
  kNone,
  kCopy,   ///< for strides that TMA cannot follow
  kWiden,  ///< tokens, to 16 bits
  kAlign,  ///< MX tokens, to FP8 under one exponent for each k-block
  kPack,   ///< block-scaled weights
};

/// The products are in FP8 if both sides can be. Otherwise tokens take the weights' type, or BF16.
struct OperandPlan {
  /// For a problem that is not refused. Tokens that were rounded to FP8 for it meet any weights as FP8.
  explicit OperandPlan(const GemmProblem& problem, bool tokens_rounded = false);

  Prepass x = Prepass::kNone;
  Prepass w = Prepass::kNone;
  DType x_element;
  bool may_use_fp8_prepass = false;  ///< with enough tokens. Precision "fp8" has a prepass of its own
  bool uses_fp8_prepass = false;
  /// So many at a time, so that they and the weights fit in the size of one widened operand.
  int64_t tokens_per_pass;
};

/// The product of one pass's tokens.
GemmProblem some_tokens(GemmProblem problem, int64_t first, int64_t count);

inline bool is_block_scaled(const GemmOperand& f) { return f.has_format && has_decoder(f.format); }
inline bool is_mx(const GemmOperand& f) { return is_block_scaled(f) && f.scale.dtype == DType::kFloat8E8M0FNU; }
inline bool is_fp8(const GemmOperand& f) {
  return !is_block_scaled(f) && (f.data.dtype == DType::kFloat8E4M3FN || f.data.dtype == DType::kFloat8E5M2);
}

/// One scale covers the rows of a matrix however many there are, as it does for a whole tensor.
inline bool covers_rows(const GemmOperand& f) {
  return f.block.rows != 1 && f.block.rows != 128 && f.block.rows >= f.rows;
}

/// Whether the kernel's own stores can write the result, with no epilogue program.
bool is_plain_store(const GemmProblem& problem);

}  // namespace falchion::detail::cuda
