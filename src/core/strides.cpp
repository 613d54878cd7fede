#include "core/strides.hpp"

#include <cstdlib>

namespace falchion::detail {
namespace {

/// The bytes from a tensor's lowest address to its highest.
struct Extent {
  int64_t begin;
  int64_t bytes;
};

/// Axes whose stride is a multiple of `period` bytes are left out; 0 leaves out none.
Extent extent_of(const TensorSpan& tensor, int64_t period = 0) {
  Extent extent{reinterpret_cast<intptr_t>(tensor.data), bytes_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    const int64_t stride = tensor.strides[axis] * bytes_of(tensor.dtype);
    if (period != 0 && stride % period == 0) continue;
    const int64_t reach = stride * (tensor.shape[axis] - 1);
    extent.begin += lesser(reach, 0);
    extent.bytes += std::abs(reach);
  }
  return extent;
}

}  // namespace

Rows rows_of(const TensorSpan& tensor) {
  const int64_t element = bytes_of(tensor.dtype);
  Rows rows{.data = static_cast<uint8_t*>(tensor.data),
            .count = 1,
            .width = tensor.shape.back(),
            .column_stride = tensor.shape.back() == 1 ? element : tensor.strides.back() * element,
            .dtype = tensor.dtype,
            .levels = 0};
  for (int axis = tensor.shape.size() - 2; axis >= 0; --axis) {
    const Rows::Level next{tensor.shape[axis], tensor.strides[axis] * element};
    rows.count *= next.size;
    if (next.size == 1) continue;
    Rows::Level& last = rows.level[greater(rows.levels - 1, 0)];
    if (rows.levels > 0 && next.stride == last.stride * last.size) {
      last.size *= next.size;
    } else {
      rows.level[rows.levels++] = next;
    }
  }
  if (rows.levels == 0) rows.level[rows.levels++] = {1, rows.width * element};
  return rows;
}

Rows contiguous_rows(void* data, const Rows& like) {
  return rows_of(TensorSpan::contiguous(data, like.dtype, {like.count, like.width}));
}

Rows padded_rows(int64_t count, int64_t width, DType dtype) {
  return {.count = count,
          .width = width,
          .column_stride = bytes_of(dtype),
          .dtype = dtype,
          .level = {{count, padded_pitch(width, dtype)}}};
}

std::optional<Stack> stack_of(const Rows& rows, int64_t matrix_rows) {
  if (rows.levels > 2 || (rows.levels == 2 && rows.level[0].size != matrix_rows)) return std::nullopt;
  const int64_t matrices = rows.count > matrix_rows && matrix_rows > 0 ? rows.count / matrix_rows : 1;
  const int64_t matrix_stride = rows.levels == 2 ? rows.level[1].stride : matrix_rows * rows.level[0].stride;
  return Stack{rows.data,
               rows.dtype,
               matrices,
               matrix_rows,
               rows.width,
               matrices > 1 ? matrix_stride : 0,
               rows.level[0].stride,
               rows.column_stride};
}

Dims with_width(Dims shape, int64_t width) {
  shape[shape.size() - 1] = width;
  return shape;
}

bool is_contiguous(const TensorSpan& tensor) {
  return tensor.shape.product() == 0 ||
         is_same_view(tensor, TensorSpan::contiguous(tensor.data, tensor.dtype, tensor.shape));
}

bool has_aligned_rows(const Rows& rows, int64_t bytes) {
  bool aligned = rows.column_stride == bytes_of(rows.dtype) && is_aligned(rows.data, bytes);
  for (int i = 0; i < rows.levels; ++i) aligned &= rows.level[i].stride % bytes == 0;
  return aligned;
}

bool is_same_view(const TensorSpan& a, const TensorSpan& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.shape == b.shape;
  for (int axis = 0; axis < a.shape.size(); ++axis) same &= a.shape[axis] == 1 || a.strides[axis] == b.strides[axis];
  return same;
}

bool may_overlap(const TensorSpan& a, const TensorSpan& b) {
  if (a.shape.product() == 0 || b.shape.product() == 0) return false;
  const Extent whole_a = extent_of(a);
  const Extent whole_b = extent_of(b);
  if (whole_a.begin + whole_a.bytes <= whole_b.begin || whole_b.begin + whole_b.bytes <= whole_a.begin) return false;

  // Interleaved slices keep to different parts of a period, which is one of their strides.
  for (const int64_t stride : a.strides) {
    const int64_t period = std::abs(stride) * bytes_of(a.dtype);
    if (period == 0) continue;
    const Extent part_a = extent_of(a, period);
    const Extent part_b = extent_of(b, period);
    const int64_t gap = ((part_b.begin - part_a.begin) % period + period) % period;
    if (gap >= part_a.bytes && gap + part_b.bytes <= period) return false;
  }
  return true;
}

bool may_overlap_itself(const TensorSpan& tensor) {
  if (tensor.shape.product() == 0) return false;
  // Each axis must step over all that the axes with smaller strides cover.
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t covered = 1;
    for (int other = 0; other < tensor.shape.size(); ++other) {
      const int64_t inner = std::abs(tensor.strides[other]);
      if (other != axis && inner <= stride) covered += inner * (tensor.shape[other] - 1);
    }
    if (tensor.shape[axis] > 1 && stride < covered) return true;
  }
  return false;
}

}  // namespace falchion::detail
