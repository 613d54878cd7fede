// Positions in tensors of a fixed rank, and their extents.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion {
namespace detail {

template <class T>
concept Integer = requires(T value) { int64_t{1} << value; };

}  // namespace detail

template <int Rank>
class Coord {
 public:
  using Index = int64_t;
  static constexpr int kRank = Rank;

  constexpr Coord() = default;

  template <detail::Integer... Indices>
    requires(sizeof...(Indices) == Rank)
  FALCHION_HOST_DEVICE constexpr explicit(Rank == 1) Coord(Indices... indices) : indices_{Index(indices)...} {}

  FALCHION_HOST_DEVICE constexpr Index operator[](int axis) const { return indices_[axis]; }
  FALCHION_HOST_DEVICE constexpr Index& operator[](int axis) { return indices_[axis]; }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index product() const {
    Index product = 1;
    for (const Index index : indices_) product *= index;
    return product;
  }

  FALCHION_HOST_DEVICE constexpr Coord& operator+=(const Coord& other) {
    for (int axis = 0; axis < Rank; ++axis) indices_[axis] += other[axis];
    return *this;
  }
  FALCHION_HOST_DEVICE constexpr Coord& operator-=(const Coord& other) {
    for (int axis = 0; axis < Rank; ++axis) indices_[axis] -= other[axis];
    return *this;
  }

  FALCHION_HOST_DEVICE friend constexpr bool operator==(const Coord& a, const Coord& b) {
    bool same = true;
    for (int axis = 0; axis < Rank; ++axis) same &= a[axis] == b[axis];
    return same;
  }

 private:
  Index indices_[Rank] = {};
};

struct MatrixCoord : Coord<2> {
  using Coord::Coord;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index row() const { return (*this)[0]; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index column() const { return (*this)[1]; }
  FALCHION_HOST_DEVICE constexpr Index& row() { return (*this)[0]; }
  FALCHION_HOST_DEVICE constexpr Index& column() { return (*this)[1]; }
};

/// A position named by how memory runs, whichever of row and column that is.
struct PitchLinearCoord : Coord<2> {
  using Coord::Coord;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index contiguous() const { return (*this)[0]; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Index strided() const { return (*this)[1]; }
  FALCHION_HOST_DEVICE constexpr Index& contiguous() { return (*this)[0]; }
  FALCHION_HOST_DEVICE constexpr Index& strided() { return (*this)[1]; }
};

namespace detail {

template <class T>
concept AnyCoord = requires(T coord) { static_cast<Coord<T::kRank>&>(coord); };

}  // namespace detail

// Clang 14 forms these for a pointer before it looks at the concept, so the rank must rule that out first.
template <detail::AnyCoord T, int = T::kRank>
FALCHION_HOST_DEVICE constexpr T operator+(T a, const detail::Like<T>& b) {
  a += b;
  return a;
}

template <detail::AnyCoord T, int = T::kRank>
FALCHION_HOST_DEVICE constexpr T operator-(T a, const detail::Like<T>& b) {
  a -= b;
  return a;
}

}  // namespace falchion
