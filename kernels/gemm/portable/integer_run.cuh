// A run of an integer weight, packed or not, with its scale and zero point.
#pragma once

#include "common/formats/integers.hpp"
#include "gemm/portable/run.cuh"

namespace falchion::detail::gemm {

template <OperandConfig F>
class IntegerRun {
  using Codes = LaneCodes<F.format>;
  using Scale = TypeOf<F.scale>;
  static constexpr bool kPacked = F.access == Access::kPacked;
  static constexpr bool kWholeRows = info_of(F.format).one_scale_per_row();
  static constexpr int kBlock = kWholeRows ? 1 << 30 : info_of(F.format).block;
  static constexpr int kPerByte = FormatTraits<F.format>::kPerByte;
  static constexpr int kBits = 8 / kPerByte;
  /// A word of each of four lanes, the run's bytes in a vector, or a word for each of them.
  static constexpr int kWords = kPacked ? 4 : F.access == Access::kVector ? 2 / kPerByte : kRun / kPerByte;
  using Words = Chunk<uint32_t, kWords>;

 public:
  FALCHION_DEVICE void aim(const OperandMatrix& matrix, int row) {
    constexpr IntegerUnit kUnit{F.format, F.scale, F.has_zero_points};
    row_ = row % kGroupRows;
    data_ = kPacked ? matrix.units(row) : matrix.data(row);
    if constexpr (!kPacked) {
      scales_ = matrix.scales(row);
      zero_points_ = matrix.zero_points(row);
    } else if constexpr (kWholeRows) {
      scales_ = matrix.packed() + matrix.operand().packed_layout().row_scale_offset(row);
      zero_points_ = matrix.packed() + matrix.operand().packed_layout().row_zero_point_offset(row);
    } else {
      scales_ = data_ + kUnit.scale_offset(0, row_);
      zero_points_ = data_ + kUnit.zero_point_offset(0, row_);
    }
  }

  FALCHION_DEVICE void load(const OperandMatrix& matrix, int column) {
    if constexpr (kPacked) {
      load_packed(column);
    } else {
      load_plain(matrix.operand(), column);
    }
  }

  /// Past the end of K the codes of a plain weight are not the zero point, but they are finite and meet zeros.
  FALCHION_DEVICE void widen(const OperandMatrix& /*matrix*/, int column, float (&values)[kRun]) const {
    using T = TypeOf<F.value_type>;
    const int zero_point = F.has_zero_points ? int(zero_point_) : info_of(F.format).symmetric_zero_point();
    const IntegerValues value_of_code({value_of<Scale>(scale_), zero_point}, F.value_type);
    const auto rounded =
        Chunk<T, kRun>::from([&](int i) { return value_of_code(code(column, i) & ((1 << kBits) - 1)); });
    FALCHION_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = rounded[i];
  }

 private:
  FALCHION_DEVICE void load_packed(int column) {
    constexpr IntegerUnit kUnit{F.format, F.scale, F.has_zero_points};
    const int64_t unit = int64_t{column / IntegerUnit::kColumns} * kUnit.bytes();
    const uint8_t* const codes = data_ + unit + kUnit.codes_offset(column / kStepColumns % 2);
    const int word = Codes::word_of(slice_of(column), register_of(column));
    FALCHION_UNROLL
    for (int i = 0; i < 4; ++i) words_.word[i] = bits_at<uint32_t>(codes + Codes::offset(row_ / 2 * 4 + i, word));
    const int rows_before = column % IntegerUnit::kColumns / kBlock * kGroupRows;
    scale_ = bits_at<Scale>(scales_ + (kWholeRows ? 0 : unit + rows_before * int{sizeof(Scale)}));
    if constexpr (F.has_zero_points) zero_point_ = zero_points_[kWholeRows ? 0 : unit + rows_before];
  }

  FALCHION_DEVICE void load_plain(const GemmOperand& operand, int column) {
    const int left = int(operand.columns) - column;
    const int block = column / kBlock;
    scale_ = left > 0 ? bits_at<Scale>(scales_ + block * operand.scale.column_stride) : 0;
    if constexpr (F.has_zero_points)
      zero_point_ = left > 0 ? zero_points_[block * operand.integers.zero_point.column_stride] : 0;
    if constexpr (F.access == Access::kVector) {
      words_ = left > 0 ? reinterpret_cast<const Words*>(data_)[column / kRun] : Words{};
    } else {
      FALCHION_UNROLL
      for (int i = 0; i < kWords; ++i) {
        words_.word[i] = i * kPerByte < left ? data_[(column / kPerByte + i) * operand.data.column_stride] : 0;
      }
    }
  }

  /// In the low bits.
  [[nodiscard]] FALCHION_DEVICE uint32_t code(int column, int i) const {
    if constexpr (kPacked) {
      const int place = Codes::place_of(slice_of(column), register_of(column));
      return words_.word[i / 2] >> (kPerByte == 2 ? 4 * place + 16 * (i % 2) : 16 * place + 8 * (i % 2));
    } else {
      return words_.word[i / (kRun / kWords)] >> i % (kRun / kWords) * kBits;
    }
  }

  FALCHION_DEVICE static int slice_of(int column) { return column % kStepColumns / (2 * kRun); }
  [[nodiscard]] FALCHION_DEVICE int register_of(int column) const { return column / kRun % 2 * 2 + row_ % 2; }

  const uint8_t* data_;
  const uint8_t* scales_;
  const uint8_t* zero_points_;
  int row_;
  Words words_;
  uint32_t scale_;
  uint32_t zero_point_;
};

}  // namespace falchion::detail::gemm
