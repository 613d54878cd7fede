// Vector kernels for quantized weights by dense tokens, compiled for several instruction sets and chosen at run time.
#pragma once

#include "core/gemm.hpp"

namespace falchion::detail::cpu {

/// How much of K the kernels take at a time.
inline constexpr int kBlockColumns = 2 * kStepColumns;

/// The kernels take scales whose exponents lie within this of 0, and leave other rows to the plain loops.
inline constexpr int kScaleExponentLimit = 32;

/// So few tokens are multiplied as the weights are decoded, which adds their sums in another order.
inline constexpr int kMostDirectTokens = 2;

/// Tokens, as [K block][token][word]. A word is one FP32 column, or two in BF16. The last block is padded with zeros.
struct TokenBlocks {
  static constexpr int kOverrun = 15;  ///< how many tokens past the last a kernel may read, and ignore

  const Word* words;
  int64_t block_pitch;
  int count;

  [[nodiscard]] const Word* block(int index) const { return words + index * block_pitch; }
};

/// Some tokens by one group of a weight's rows.
struct GroupProduct {
  const OperandMatrix& weight;
  int first_row;
  TokenBlocks tokens;
  Word* sums;  ///< has room for a whole group, for each token
  int64_t sums_pitch;
  bool as_many;  ///< however few the tokens, sums are added in the order that many would get

  [[nodiscard]] int rows() const { return int(lesser(weight.operand().rows - first_row, kGroupRows)); }
  [[nodiscard]] int steps() const { return int(ceil_div(weight.operand().columns, kStepColumns)); }
};

/// Returns false if the group is the plain loops' to multiply: it holds NaN, infinity or an extreme scale.
using GroupKernel = bool (*)(const GroupProduct&);

struct VectorKernel {
  GroupKernel multiply = nullptr;
  int columns_per_word = 1;
};

/// With a null `multiply` if there is none for this problem on this CPU.
VectorKernel vector_kernel_for(const GemmProblem& problem);

}  // namespace falchion::detail::cpu
