// Sums of products from the vector kernels, with the plain loops for the few numbers that those cannot be trusted with.
#pragma once

#include <vector>

#include "cpu/plain_product.hpp"
#include "cpu/vector/kernels.hpp"

namespace falchion::detail::cpu {

/// As PlainProduct, for a problem that has a VectorKernel.
class VectorProduct {
 public:
  VectorProduct(const GemmProblem& problem, int most_rows);

  /// `a` must outlive the products with this slab.
  void load(const OperandMatrix& a, RowRange rows);
  void multiply(RowRange rows, const OperandMatrix& b, Matrix<Word>& sums) const;

 private:
  /// Whether a token has finite elements so far from 1 that a kernel may flush them, or overflow.
  struct Outliers {
    bool tiny;
    bool huge;
  };

  [[nodiscard]] int block_words() const { return kBlockColumns / kernel_.columns_per_word; }
  void load_token(int token, float* values);
  [[nodiscard]] bool is_in_doubt(int token, const Word* sums) const;
  void multiply_plainly(const std::vector<int>& tokens, const OperandMatrix& b, const std::vector<RowRange>& columns,
                        Matrix<Word>& sums) const;

  const GemmProblem& problem_;
  VectorKernel kernel_;
  Matrix<Word> blocks_;  ///< a row for each K block
  std::vector<Outliers> outliers_;
  const OperandMatrix* a_ = nullptr;
  int first_row_ = 0;
};

}  // namespace falchion::detail::cpu
