// How operators address tensors: as a list of rows, whatever the rank and strides.
#pragma once

#include "falchion/common/format.hpp"
#include "falchion/common/layout.hpp"

namespace falchion::detail {

/// A tensor's last axis, and its other axes merged into as few levels as their strides allow. Strides are in bytes.
struct Rows {
  struct Level {
    int64_t size;
    int64_t stride;
  };

  uint8_t* data = nullptr;  ///< null for an optional tensor that is absent
  int64_t count = 0;
  int64_t width = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kUint8;
  int levels = 1;
  Level level[kMaxRank - 1] = {};  ///< innermost first

  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* row(int64_t index) const {
    if (levels == 1) return data + index * level[0].stride;
    int64_t offset = 0;
    FALCHION_ROLLED
    for (int i = 0; i < levels; ++i) {
      offset += index % level[i].size * level[i].stride;
      index /= level[i].size;
    }
    return data + offset;
  }
};

/// A quantized tensor in the ecosystem's layout: a stack of matrices, each of `matrix_rows` rows of `blocks` blocks.
struct QuantizedRows {
  Rows data;
  Rows scale;         ///< when swizzled, contiguous and padded; one for the whole tensor is broadcast to every row
  Rows global_scale;  ///< one FP32 number for each row, by broadcasting
  int64_t matrix_rows = 0;
  int64_t blocks = 0;
  Format format{};
  bool swizzled = false;
  Rows zero_point;  ///< a byte for each scale, or absent

  [[nodiscard]] FALCHION_HOST_DEVICE layout::ScaleSwizzle swizzle() const {
    return layout::ScaleSwizzle::packed({matrix_rows, blocks});
  }
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t swizzled_size() const { return swizzle().capacity({matrix_rows, blocks}); }

  /// What a writer must zero first, so that no padding is left unwritten.
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t bytes_to_clear() const {
    return swizzled && swizzled_size() != matrix_rows * blocks ? scale.count * scale.width * scale.column_stride : 0;
  }

  /// A scale lies scale_offset() bytes after the scales() of its row.
  template <Format F>
  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* scales(int64_t row) const {
    constexpr int kBlockRows = greater(info_of(F).block_rows, 1);
    if (kBlockRows == 1 && !swizzled) return scale.row(row);
    const int64_t matrix = row < matrix_rows ? 0 : row / matrix_rows;
    row -= matrix * matrix_rows;
    if (kBlockRows > 1) return scale.row(matrix * ceil_div(matrix_rows, kBlockRows) + row / kBlockRows);
    return scale.data + (matrix * swizzled_size() + swizzle()({row, 0})) * scale.column_stride;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t scale_offset(int64_t block) const {
    return (swizzled ? layout::ScaleSwizzle()({0, block}) : block) * scale.column_stride;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE float global_scale_at(int64_t row) const {
    return global_scale.data ? *reinterpret_cast<const float*>(global_scale.row(row)) : 1.0F;
  }
};

/// The value of a stored scale. Checkpoints may hold FP32 scales in 16 bits.
template <Format F>
FALCHION_HOST_DEVICE float scale_value(const uint8_t* stored, DType dtype) {
  using Scale = FormatTraits<F>::Scale;
  if (kSame<Scale, float> && dtype == DType::kBFloat16) return float(*reinterpret_cast<const BFloat16*>(stored));
  if (kSame<Scale, float> && dtype == DType::kFloat16) return float(*reinterpret_cast<const Float16*>(stored));
  return float(*reinterpret_cast<const Scale*>(stored));
}

}  // namespace falchion::detail
