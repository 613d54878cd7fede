// Layouts: maps from a position to an offset, in elements. They have CUTLASS's names and meanings, and each has
//
//     layout(coord)            the offset of a position
//     layout.inverse(offset)   the position at an offset
//     layout.stride()          the numbers that tell it from others of its kind
//     layout.capacity(extent)  how many elements a tensor of that extent needs, padding included
//     Layout::packed(extent)   the layout of that kind with the least padding
#pragma once

#include "falchion/common/coord.hpp"

namespace falchion {
namespace layout {

enum class Matrix : uint8_t { kColumnMajor, kRowMajor };

}  // namespace layout

namespace detail {

template <class Position, int Strides = 1>
class LayoutBase {
 public:
  using Index = int64_t;
  using LongIndex = int64_t;
  using TensorCoord = Position;
  using Stride = Coord<Strides>;
  static constexpr int kRank = Position::kRank;
  static constexpr int kStrideRank = Strides;

  FALCHION_HOST_DEVICE constexpr LayoutBase(Stride stride = {}) : stride_(stride) {}

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Stride stride() const { return stride_; }
  FALCHION_HOST_DEVICE constexpr Stride& stride() { return stride_; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index stride(int index) const { return stride_[index]; }
  FALCHION_HOST_DEVICE constexpr Index& stride(int index) { return stride_[index]; }

 private:
  Stride stride_;
};

/// The arithmetic of every layout that is made of lines: rows, or columns. Groups of `interleave` lines lie `pitch`
/// apart, and within a group the lines take turns, element by element.
struct Lines {
  int along;  ///< the axis on which a line runs
  int64_t interleave;
  int64_t pitch;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t offset(const Coord<2>& coord) const {
    const int64_t line = coord[1 - along];
    return line / interleave * pitch + coord[along] * interleave + line % interleave;
  }

  template <class Position>
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Position inverse(int64_t offset) const {
    const int64_t line = offset / pitch * interleave + offset % pitch % interleave;
    const int64_t place = offset % pitch / interleave;
    return along == 1 ? Position(line, place) : Position(place, line);
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t capacity(const Coord<2>& extent) const {
    return ceil_div(extent[1 - along], interleave) * pitch;
  }
};

template <class Position, int Along, int Interleave>
class LineLayout : public LayoutBase<Position> {
  static_assert(Interleave >= 1);

 public:
  static constexpr int kInterleave = Interleave;

  FALCHION_HOST_DEVICE constexpr LineLayout(int64_t ldm = 0) : LayoutBase<Position>(Coord<1>(ldm)) {}
  FALCHION_HOST_DEVICE constexpr LineLayout(Coord<1> stride) : LayoutBase<Position>(stride) {}

  FALCHION_HOST_DEVICE static constexpr LineLayout packed(const Position& extent) { return extent[Along] * Interleave; }

  FALCHION_HOST_DEVICE constexpr int64_t operator()(const Position& coord) const { return lines().offset(coord); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Position inverse(int64_t offset) const {
    return lines().template inverse<Position>(offset);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t capacity(const Position& extent) const {
    return lines().capacity(extent);
  }

 private:
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Lines lines() const { return {Along, Interleave, this->stride(0)}; }
};

}  // namespace detail

namespace layout {

template <int Interleave>
using RowMajorInterleaved = detail::LineLayout<MatrixCoord, 1, Interleave>;
template <int Interleave>
using ColumnMajorInterleaved = detail::LineLayout<MatrixCoord, 0, Interleave>;

using RowMajor = RowMajorInterleaved<1>;
using ColumnMajor = ColumnMajorInterleaved<1>;
using PitchLinear = detail::LineLayout<PitchLinearCoord, 0, 1>;

/// Any of the four matrix layouts above, chosen at run time. Its strides are the pitch and the interleave.
class GeneralMatrix : public detail::LayoutBase<MatrixCoord, 2> {
 public:
  FALCHION_HOST_DEVICE constexpr GeneralMatrix() : GeneralMatrix(Matrix::kColumnMajor, 0, 1) {}
  FALCHION_HOST_DEVICE constexpr GeneralMatrix(Matrix layout_id, int64_t ldm, int64_t interleave)
      : LayoutBase({ldm, interleave}), layout_id_(layout_id) {}

  FALCHION_HOST_DEVICE static constexpr GeneralMatrix packed(const MatrixCoord& extent,
                                                             Matrix layout_id = Matrix::kColumnMajor,
                                                             int64_t interleave = 1) {
    return {layout_id, (layout_id == Matrix::kRowMajor ? extent.column() : extent.row()) * interleave, interleave};
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Matrix layout_id() const { return layout_id_; }

  FALCHION_HOST_DEVICE constexpr int64_t operator()(const MatrixCoord& coord) const { return lines().offset(coord); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr MatrixCoord inverse(int64_t offset) const {
    return lines().inverse<MatrixCoord>(offset);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t capacity(const MatrixCoord& extent) const {
    return lines().capacity(extent);
  }

 private:
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr detail::Lines lines() const {
    return {layout_id_ == Matrix::kRowMajor ? 1 : 0, stride(1), stride(0)};
  }

  Matrix layout_id_;
};

/// The scale layout of Blackwell's tensor cores: tiles of 128 rows by 4 scales, in which every 32nd row is adjacent.
/// Tiles follow each other along a row, and the stride is the distance from one row of tiles to the next.
class ScaleSwizzle : public detail::LayoutBase<MatrixCoord> {
 public:
  static constexpr int kTileRows = 128;
  static constexpr int kTileColumns = 4;

  FALCHION_HOST_DEVICE constexpr ScaleSwizzle(int64_t ldm = 0) : LayoutBase(Stride(ldm)) {}
  FALCHION_HOST_DEVICE constexpr ScaleSwizzle(Stride stride) : LayoutBase(stride) {}

  FALCHION_HOST_DEVICE static constexpr ScaleSwizzle packed(const MatrixCoord& extent) {
    return kTileRows * detail::round_up(extent.column(), kTileColumns);
  }

  /// The sum of a part for the row and a part for the column, so a kernel may work the two out separately.
  FALCHION_HOST_DEVICE constexpr int64_t operator()(const MatrixCoord& coord) const {
    const auto row = uint64_t(coord.row());
    const auto column = uint64_t(coord.column());
    return int64_t(row / kTileRows * stride(0) + row % 32 * 16 + row % kTileRows / 32 * kTileColumns +
                   column / kTileColumns * kTileSize + column % kTileColumns);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr MatrixCoord inverse(int64_t offset) const {
    const int64_t rest = offset % stride(0);
    return {offset / stride(0) * kTileRows + rest % 16 / kTileColumns * 32 + rest % kTileSize / 16,
            rest / kTileSize * kTileColumns + rest % kTileColumns};
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t capacity(const MatrixCoord& extent) const {
    return detail::ceil_div(extent.row(), kTileRows) * stride(0);
  }

 private:
  static constexpr int kTileSize = kTileRows * kTileColumns;
};

}  // namespace layout
}  // namespace falchion
