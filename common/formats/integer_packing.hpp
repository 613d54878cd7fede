// As packing.hpp, for integer formats.
#pragma once

#include "common/formats/packing.hpp"

namespace falchion::detail {

/// Packs and unpacks a PairOfRows, as RowPair does. The lane of quarter 0 or 1 also moves that row's scales and zero
/// points, and a matrix's first pair of rows writes its order of columns.
template <Format F>
class IntegerRowPair {
  static constexpr bool kNibbles = FormatTraits<F>::kPerByte == 2;
  static constexpr bool kWholeRows = info_of(F).one_scale_per_row();
  static constexpr int kBlock = kWholeRows ? 1 << 30 : FormatTraits<F>::kBlock;

 public:
  FALCHION_HOST_DEVICE IntegerRowPair(const PackParams& params, int64_t pair)
      : params_(params), unit_{F, params.layout.scale, params.layout.has_zero_points}, pair_(params, pair) {
    FALCHION_UNROLL
    for (int row = 0; row < 2; ++row) {
      zero_points_[row] =
          unit_.has_zero_points && row < pair_.rows ? pair_.plain.zero_point.row(pair_.plain_row(row)) : nullptr;
    }
  }

  FALCHION_HOST_DEVICE void pack(int step, int quarter, ScaleRange (&ranges)[2]) const {
    LaneCodes<F> codes = step < pair_.vector_steps ? pair_.read_vectors(step, quarter)
                                                   : pair_.read_bytes(step, quarter, padding(0) | padding(1) << 16);
    if constexpr (kNibbles) {
      FALCHION_UNROLL
      for (int i = 0; i < 4; ++i) codes.word(i) = NibbleFp4::scatter(codes.word(i));
    }
    codes.store(unit(step) + unit_.codes_offset(step % 2), pair_.lane(quarter));
    ScaleRange range = quarter == 0 ? ranges[0] : ranges[1];
    if (quarter < 2) for_each_block(step, [&](int block) { pack_block(quarter, block, range); });
    if (quarter == 0) ranges[0] = range;
    if (quarter == 1) ranges[1] = range;
    if (params_.layout.has_column_order && pair_.first_row == 0) pack_order(step * kStepColumns + quarter * 16);
  }

  /// A whole row's scale goes here, since a row of no columns has one too.
  FALCHION_HOST_DEVICE void record(int row, ScaleRange range) const {
    if constexpr (kWholeRows) pack_block(row, 0, range);
    pair_.summaries[row] = range.summary();
  }

  /// For rows of no columns, step 0 gives their scales.
  FALCHION_HOST_DEVICE void unpack(int step, int quarter) const {
    if (kWholeRows && step == 0 && quarter < 2) unpack_block(quarter, 0);
    if (step >= params_.layout.steps()) return;
    auto codes = LaneCodes<F>::load(unit(step) + unit_.codes_offset(step % 2), pair_.lane(quarter));
    if constexpr (kNibbles) {
      FALCHION_UNROLL
      for (int i = 0; i < 4; ++i) codes.word(i) = NibbleFp4::gather(codes.word(i));
    }
    pair_.write_bytes(step, quarter, codes);
    if (quarter < 2) for_each_block(step, [&](int block) { unpack_block(quarter, block); });
  }

 private:
  struct Places {
    uint8_t* scale;
    uint8_t* zero_point;
  };

  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* unit(int step) const {
    return pair_.units + int64_t{step / 2} * unit_.bytes();
  }

  /// Visits the blocks of a unit that start in this step.
  template <class Visit>
  FALCHION_HOST_DEVICE static void for_each_block(int step, Visit visit) {
    if constexpr (!kWholeRows) {
      FALCHION_ROLLED
      for (int block = ceil_div(step * kStepColumns, kBlock); block * kBlock < (step + 1) * kStepColumns; ++block)
        visit(block);
    }
  }

  [[nodiscard]] FALCHION_HOST_DEVICE bool is_padding(int row, int block) const {
    return row >= pair_.rows || block >= pair_.plain.blocks;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE Places plain_places(int row, int block) const {
    // Registers cannot be indexed.
    return {(row == 0 ? pair_.scales[0] : pair_.scales[1]) + block * pair_.plain.scale.column_stride,
            (row == 0 ? zero_points_[0] : zero_points_[1]) + block * pair_.plain.zero_point.column_stride};
  }

  [[nodiscard]] FALCHION_HOST_DEVICE Places packed_places(int row, int block) const {
    row += pair_.first_row;
    if constexpr (kWholeRows) {
      return {pair_.packed + params_.layout.row_scale_offset(row),
              pair_.packed + params_.layout.row_zero_point_offset(row)};
    } else {
      constexpr int kBlocks = IntegerUnit::kColumns / kBlock;
      uint8_t* const first = unit(block / kBlocks * 2);
      return {first + unit_.scale_offset(block % kBlocks, row % kGroupRows),
              first + unit_.zero_point_offset(block % kBlocks, row % kGroupRows)};
    }
  }

  /// Blocks of padding repeat that of the row's last one.
  [[nodiscard]] FALCHION_HOST_DEVICE int zero_point(int row, int block) const {
    if (!unit_.has_zero_points || row >= pair_.rows) return info_of(F).symmetric_zero_point();
    return *plain_places(row, lesser(block, int(pair_.plain.blocks) - 1)).zero_point;
  }

  /// Sixteen bits of the code that a row is padded with.
  [[nodiscard]] FALCHION_HOST_DEVICE uint32_t padding(int row) const {
    return lesser(zero_point(row, int(pair_.plain.blocks)), info_of(F).largest_code()) * (kNibbles ? 0x1111 : 0x0101);
  }

  FALCHION_HOST_DEVICE void copy_scale(const uint8_t* from, uint8_t* to) const {
    if (unit_.scale == DType::kFloat32) {
      *reinterpret_cast<uint32_t*>(to) = from ? read_at<uint32_t>(from) : 0;
    } else {
      *reinterpret_cast<uint16_t*>(to) = from ? read_at<uint16_t>(from) : 0;
    }
  }

  FALCHION_HOST_DEVICE void pack_block(int row, int block, ScaleRange& range) const {
    const uint8_t* const scale = is_padding(row, block) ? nullptr : plain_places(row, block).scale;
    const Places to = packed_places(row, block);
    copy_scale(scale, to.scale);
    if (unit_.has_zero_points) *to.zero_point = uint8_t(zero_point(row, block));
    const uint32_t magnitude = scale ? magnitude_bits(scale_value<F>(scale, unit_.scale)) : 0;
    range.top = greater(range.top, int(magnitude >> 23));
    if (magnitude != 0) range.bottom = lesser(range.bottom, int(magnitude >> 23));
  }

  FALCHION_HOST_DEVICE void unpack_block(int row, int block) const {
    if (is_padding(row, block)) return;
    const Places from = packed_places(row, block);
    const Places to = plain_places(row, block);
    copy_scale(from.scale, to.scale);
    if (unit_.has_zero_points) *to.zero_point = *from.zero_point;
  }

  FALCHION_HOST_DEVICE void pack_order(int first) const {
    const Rows& order = params_.column_order;
    auto* const to = reinterpret_cast<int32_t*>(pair_.packed + params_.layout.column_order_offset());
    FALCHION_ROLLED
    for (int i = first; i < first + 16; ++i) {
      to[i] = i < order.width ? read_at<int32_t>(order.row(pair_.matrix) + i * order.column_stride) : 0;
    }
  }

  const PackParams& params_;
  IntegerUnit unit_;
  PairOfRows<F> pair_;
  uint8_t* zero_points_[2];  ///< plain
};

/// For any format that has_units().
template <Format F>
using Packer = Either<is_integer_format(F), IntegerRowPair<F>, RowPair<F>>;

}  // namespace falchion::detail
