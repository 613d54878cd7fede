// Copies between any two layouts, for tensors that the tuned kernels cannot address.
#pragma once

#include "common/params/copy.hpp"
#include "cursor.cuh"
#include "grid.cuh"

namespace falchion::detail {

template <int Bytes>
FALCHION_DEVICE void copy(const CopyPlan& plan) {
  using T = Unsigned<Bytes>;
  constexpr int kLength = CopyPlan::kPieceBytes / Bytes;
  constexpr Walk kPiece{RowAccess::kRagged, kLength, 1, kLength, 1};
  const Rows& from = plan.rows.from;
  const Rows& to = plan.rows.to;
  for_each_cell(plan.lines, plan.line_items, [&](int64_t line, int64_t item) {
    if (plan.method == CopyMethod::kElements) {
      const auto element = [&](const Rows& rows) {
        return reinterpret_cast<T*>(rows.row(line) + item * rows.column_stride);
      };
      *element(to) = *element(from);
      return;
    }
    const Place place = plan.method == CopyMethod::kGatherDown
                            ? Place::in(to, item / 2, (2 * line + item % 2) * kLength)
                            : Place::in(to, line, item * kLength);
    Cursor<T, kPiece>(to, place).store(0, plan.method == CopyMethod::kVectors
                                              ? Cursor<T, kPiece>(from, place).load(0)
                                              : Cursor<T, kPiece.with(RowAccess::kStrided)>(from, place).load(0));
  });
}

/// An operand's scales of type D, as contiguous FP32.
template <DType D>
FALCHION_DEVICE void copy_scales(const CopyScalesParams& params) {
  const GemmOperand& from = params.from;
  for_each_cell(from.matrices * params.rows, params.columns, [&](int64_t row, int64_t column) {
    const OperandMatrix matrix(from, row / params.rows);
    const uint8_t* const scale =
        matrix.scales(int(row % params.rows * from.block.rows)) + matrix.scale_offset(int(column * from.block.columns));
    params.to[row * params.columns + column] = float(*reinterpret_cast<const TypeOf<D>*>(scale));
  });
}

}  // namespace falchion::detail
