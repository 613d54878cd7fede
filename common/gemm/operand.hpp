// One side of a matrix product, in a form that covers dense, scaled, quantized and packed operands alike.
#pragma once

#include "common/formats/packed_layout.hpp"
#include "common/formats/rows.hpp"

namespace falchion::detail {

/// A stack of matrices whose rows run along K. A value is its element, times its block's scale, times its row's
/// global scale. Only `b` may be of an integer format, whose values are as `Integers` says.
struct GemmOperand {
  struct Block {
    int64_t matrices = 1;
    int64_t rows = 1;
    int64_t columns = 1;
  };

  /// A value is (code - zero point) * scale, as dequantize() would write it in `value_type`.
  struct Integers {
    DType value_type = DType::kFloat32;  ///< the tokens' type, or BF16 if they are not dense
    bool has_zero_points = false;
    bool has_column_order = false;  ///< only when packed. A GEMM gets tokens that are already in that order
    Rows zero_point;                ///< when it has them and is not packed
  };

  Rows data;             ///< when packed, only its address and type mean anything
  Rows scale;            ///< when packed, only its type; when swizzled, its address and type
  Rows global_scale;     ///< one FP32 number for each row, by broadcasting, or absent
  int64_t matrices = 1;  ///< a single matrix serves every batch
  int64_t rows = 0;
  int64_t columns = 0;
  Block block;  ///< what one scale covers
  bool scaled = false;
  bool swizzled = false;
  bool pairs_down = false;  ///< the two codes in a byte belong to neighbouring rows, not columns
  bool is_packed = false;
  bool has_format = false;  ///< the same bytes are a QuantizedTensor or PackedWeight of `format`
  Format format{};
  Integers integers;

  [[nodiscard]] FALCHION_HOST_DEVICE bool has_integer_format() const { return has_format && is_integer_format(format); }

  [[nodiscard]] FALCHION_HOST_DEVICE PackedLayout packed_layout() const {
    return {format, rows, columns, scale.dtype, integers.has_zero_points, integers.has_column_order};
  }

  /// For an operand that has a format and is not packed.
  [[nodiscard]] FALCHION_HOST_DEVICE QuantizedRows quantized_rows() const {
    return {data, scale, global_scale, rows, ceil_div(columns, block.columns), format, swizzled, integers.zero_point};
  }
};

/// Finds things in one of an operand's matrices, where every address is a row's part plus a column's part.
class OperandMatrix {
 public:
  FALCHION_HOST_DEVICE OperandMatrix(const GemmOperand& operand, int64_t batch) : operand_(operand) {
    const int64_t matrix = operand.matrices == 1 ? 0 : batch;
    data_ = operand.is_packed ? operand.data.data + matrix * operand.packed_layout().bytes()
                              : operand.data.row(matrix * operand.rows >> int{operand.pairs_down});
    global_scales_ = operand.global_scale.row(matrix * operand.rows);
    zero_points_ = operand.integers.zero_point.row(matrix * operand.rows);
    if (!operand.scaled || operand.is_packed) return;
    const MatrixCoord extent(ceil_div(operand.rows, operand.block.rows),
                             ceil_div(operand.columns, operand.block.columns));
    const int64_t block = matrix / operand.block.matrices;
    swizzle_ = layout::ScaleSwizzle::packed(extent);
    scales_ = operand.swizzled ? operand.scale.data + block * swizzle_.capacity(extent) * bytes_of(operand.scale.dtype)
                               : operand.scale.row(block * extent.row());
  }

  [[nodiscard]] FALCHION_HOST_DEVICE const GemmOperand& operand() const { return operand_; }

  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* data(int row) const {
    return data_ + (row >> int{operand_.pairs_down}) * operand_.data.level[0].stride;
  }

  /// What the offsets of a packed operand's layout count from.
  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* packed() const { return data_; }

  /// The first unit of the row's group, in a packed operand.
  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* units(int row) const {
    return data_ + operand_.packed_layout().unit_offset(row / kGroupRows, 0);
  }

  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* scales(int row) const {
    const int block = row / int(operand_.block.rows);
    return scales_ + (operand_.swizzled ? swizzled({block, 0}) : block * operand_.scale.level[0].stride);
  }
  /// In bytes from scales().
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t scale_offset(int column) const {
    const int block = column / int(operand_.block.columns);
    return operand_.swizzled ? swizzled({0, block}) : block * operand_.scale.column_stride;
  }

  /// Of an integer operand that has them and is not packed.
  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* zero_points(int row) const {
    return zero_points_ + row * operand_.integers.zero_point.level[0].stride;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE float global_scale(int row) const {
    if (!operand_.global_scale.data) return 1;
    return *reinterpret_cast<const float*>(global_scales_ + row * operand_.global_scale.level[0].stride);
  }

 private:
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t swizzled(const MatrixCoord& block) const {
    return swizzle_(block) * bytes_of(operand_.scale.dtype);
  }

  const GemmOperand& operand_;
  const uint8_t* data_;
  const uint8_t* global_scales_;
  const uint8_t* zero_points_;
  const uint8_t* scales_ = nullptr;
  layout::ScaleSwizzle swizzle_;
};

}  // namespace falchion::detail
