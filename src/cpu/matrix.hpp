// Working memory for a product.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace falchion::detail::cpu {

/// Row-major. Its elements start unset.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t width) : width_(width), values_(std::make_unique_for_overwrite<T[]>(rows * width)) {}

  static Matrix zeros(int64_t rows, int64_t width) {
    Matrix matrix(rows, width);
    std::fill_n(matrix[0], rows * width, T{});
    return matrix;
  }

  T* operator[](int64_t row) { return values_.get() + row * width_; }
  const T* operator[](int64_t row) const { return values_.get() + row * width_; }
  [[nodiscard]] int64_t width() const { return width_; }

 private:
  int64_t width_;
  std::unique_ptr<T[]> values_;
};

}  // namespace falchion::detail::cpu
