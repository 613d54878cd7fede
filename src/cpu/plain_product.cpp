// Each thread decodes a narrow panel of b's rows, and takes dot products with the slab.
#include "cpu/plain_product.hpp"

#include <bit>
#include <cstring>

#include "cpu/operand_rows.hpp"
#include "cpu/parallel.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr int kPanelRows = 16;
// 3 by 4 sums, 3 rows of a and one of b fill AVX2's sixteen registers.
constexpr int kDotSlabRows = 3;
constexpr int kDotPanelRows = 4;

/// sums[i + t][column + r] = slab[i + t] . panel[j + r]. Each sum's order is the same for every `Rows`.
template <int Rows, class T>
void dot_products(const Matrix<T>& slab, int i, const Matrix<T>& panel, int j, int64_t depth, Matrix<Word>& sums,
                  int64_t column) {
  Vector<T> lanes[Rows][kDotPanelRows] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    Vector<T> a[Rows];
    FALCHION_UNROLL
    for (int t = 0; t < Rows; ++t) std::memcpy(&a[t], slab[i + t] + k, sizeof(Vector<T>));
    FALCHION_UNROLL
    for (int r = 0; r < kDotPanelRows; ++r) {
      Vector<T> b;
      std::memcpy(&b, panel[j + r] + k, sizeof(b));
      FALCHION_UNROLL
      for (int t = 0; t < Rows; ++t) lanes[t][r] += a[t] * b;
    }
  }
  FALCHION_UNROLL
  for (int t = 0; t < Rows; ++t) {
    FALCHION_UNROLL
    for (int r = 0; r < kDotPanelRows; ++r) {
      const Vector<T> v = lanes[t][r];
      sums[i + t][column + r] = std::bit_cast<Word>(((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])));
    }
  }
}

}  // namespace

template <class T>
PlainProduct<T>::PlainProduct(const GemmProblem& problem, int most_rows)
    : slab_(Matrix<T>::zeros(round_up(most_rows, 2), problem.a.packed_layout().steps() * kStepColumns)) {}

template <class T>
void PlainProduct<T>::load(const OperandMatrix& a, RowRange rows) {
  parallel_for(ceil_div(rows.size(), 2), 2 * a.operand().columns, [&](int64_t begin, int64_t end) {
    const int count = int(lesser(2 * end, rows.size()) - 2 * begin);
    decode_rows(a, int(rows.begin + 2 * begin), count, slab_[2 * begin], slab_.width());
  });
}

template <class T>
void PlainProduct<T>::gather(const OperandMatrix& a, std::span<const int> rows) {
  for (int i = 0; const int row : rows) decode_rows(a, row, 1, slab_[i++], slab_.width());
}

template <class T>
void PlainProduct<T>::multiply(RowRange rows, const OperandMatrix& b, RowRange columns, Matrix<Word>& sums) const {
  const int64_t depth = b.operand().columns;
  parallel_for(ceil_div(columns.size(), kPanelRows), kPanelRows * depth, [&](int64_t begin, int64_t end) {
    auto panel = Matrix<T>::zeros(kPanelRows, slab_.width());
    for (int64_t index = begin; index < end; ++index) {
      const int first = int(columns.begin + index * kPanelRows);
      decode_rows(b, first, lesser(columns.end - first, kPanelRows), panel[0], panel.width());
      for (int i = rows.begin; i < rows.end;) {
        const bool full = i + kDotSlabRows <= rows.end;
        for (int j = 0; j < kPanelRows; j += kDotPanelRows) {
          if (full) dot_products<kDotSlabRows>(slab_, i, panel, j, depth, sums, first + j);
          if (!full) dot_products<1>(slab_, i, panel, j, depth, sums, first + j);
        }
        i += full ? kDotSlabRows : 1;
      }
    }
  });
}

template class PlainProduct<float>;
template class PlainProduct<uint32_t>;

}  // namespace falchion::detail::cpu
