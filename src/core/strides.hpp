// What a tensor's strides say about the memory that it covers.
#pragma once

#include <optional>

#include "common/formats/rows.hpp"
#include "falchion/tensor.hpp"

namespace falchion::detail {

/// The tensor has at least one dimension.
Rows rows_of(const TensorSpan& tensor);

/// Rows of the same count, width and type as `like`, with no gaps.
Rows contiguous_rows(void* data, const Rows& like);

/// In a workspace each row starts on a multiple of 16 bytes.
inline int64_t padded_pitch(int64_t width, DType dtype) { return round_up(width * bytes_of(dtype), 16); }

/// Rows for a workspace. They have no address yet.
Rows padded_rows(int64_t count, int64_t width, DType dtype);

/// Evenly spaced matrices of evenly spaced rows. Strides are in bytes.
struct Stack {
  uint8_t* data;
  DType dtype;
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t matrix_stride;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] Stack transposed() const {
    return {data, dtype, matrices, columns, rows, matrix_stride, column_stride, row_stride};
  }
};

/// The same rows as matrices of `matrix_rows` each, if their strides allow.
std::optional<Stack> stack_of(const Rows& rows, int64_t matrix_rows);

/// `shape` with another last size.
Dims with_width(Dims shape, int64_t width);

bool is_contiguous(const TensorSpan& tensor);

inline bool is_aligned(const void* pointer, int64_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

/// Whether every row is contiguous and starts on a multiple of `bytes`.
bool has_aligned_rows(const Rows& rows, int64_t bytes);

/// Whether two views name the same elements in the same order.
bool is_same_view(const TensorSpan& a, const TensorSpan& b);

/// False only if no byte is shared. Slices of one buffer that take different columns or rows do not overlap.
bool may_overlap(const TensorSpan& a, const TensorSpan& b);

bool may_overlap_itself(const TensorSpan& tensor);

}  // namespace falchion::detail
