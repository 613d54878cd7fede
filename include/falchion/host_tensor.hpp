// A tensor that owns host memory, and the printing of tensors. Nothing here needs the compiled library.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <type_traits>
#include <vector>

#include "falchion/common/tensor_view.hpp"
#include "falchion/error.hpp"

namespace falchion {

/// Elements start as zero bits, and a copy has elements of its own.
template <class T, class LayoutType>
class HostTensor {
  static_assert(!std::is_same_v<T, bool>, "store flags as uint8_t");

 public:
  using Element = T;
  using Layout = LayoutType;
  using TensorCoord = typename Layout::TensorCoord;

  HostTensor() = default;
  explicit HostTensor(const TensorCoord& extent) : HostTensor(extent, Layout::packed(checked(extent))) {}

  HostTensor(const TensorCoord& extent, const Layout& layout) : extent_(checked(extent)), layout_(layout) {
    if (layout.stride(0) < tightest(extent, layout).stride(0)) {
      refuse("a stride of " + std::to_string(layout.stride(0)) + " is too small for", extent);
    }
    storage_.resize(detail::kIsNibble<T> ? detail::ceil_div(capacity(), 2) : capacity());
  }

  /// Starts afresh, with the arguments of a constructor.
  void reset(const TensorCoord& extent = {}) { *this = HostTensor(extent); }
  void reset(const TensorCoord& extent, const Layout& layout) { *this = HostTensor(extent, layout); }

  [[nodiscard]] const TensorCoord& extent() const { return extent_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] auto stride() const { return layout_.stride(); }
  [[nodiscard]] int64_t stride(int index) const { return layout_.stride(index); }
  [[nodiscard]] int64_t offset(const TensorCoord& coord) const { return layout_(coord); }
  [[nodiscard]] int64_t size() const { return extent_.product(); }
  /// In elements, padding included.
  [[nodiscard]] int64_t capacity() const { return layout_.capacity(extent_); }

  T* host_data() { return storage_.data(); }
  TensorRef<T, Layout> host_ref() { return {host_data(), layout_}; }
  TensorView<T, Layout> host_view() { return {host_ref(), extent_}; }
  decltype(auto) host_data(int64_t offset) { return host_ref().data(offset); }
  decltype(auto) at(const TensorCoord& coord) { return host_ref().at(inside(coord)); }

  [[nodiscard]] const T* host_data() const { return storage_.data(); }
  [[nodiscard]] TensorRef<const T, Layout> host_ref() const { return {host_data(), layout_}; }
  [[nodiscard]] TensorView<const T, Layout> host_view() const { return {host_ref(), extent_}; }
  [[nodiscard]] decltype(auto) host_data(int64_t offset) const { return host_ref().data(offset); }
  [[nodiscard]] decltype(auto) at(const TensorCoord& coord) const { return host_ref().at(inside(coord)); }

 private:
  static Layout tightest(const TensorCoord& extent, const Layout& like) {
    if constexpr (std::is_same_v<Layout, layout::GeneralMatrix>) {
      if (like.stride(1) < 1) refuse("the interleave must be 1 or more, for", extent);
      return Layout::packed(extent, like.layout_id(), like.stride(1));
    } else {
      return Layout::packed(extent);
    }
  }

  static std::string text_of(const TensorCoord& coord) {
    return "(" + std::to_string(coord[0]) + ", " + std::to_string(coord[1]) + ")";
  }

  [[noreturn]] static void refuse(const std::string& cause, const TensorCoord& extent) {
    throw Error(Error::Kind::kValue, "HostTensor: " + cause + " the extent " + text_of(extent));
  }

  static TensorCoord checked(const TensorCoord& extent) {
    constexpr int64_t kMostElements = int64_t{1} << 48;
    if (extent[0] < 0 || extent[1] < 0) refuse("there is a negative size in", extent);
    if (detail::greater(extent[0], 1) > kMostElements / detail::greater(extent[1], 1)) {
      refuse("there are more than 2^48 elements in", extent);
    }
    return extent;
  }

  [[nodiscard]] TensorCoord inside(const TensorCoord& coord) const {
    if (!host_view().contains(coord)) refuse(text_of(coord) + " is outside", extent_);
    return coord;
  }

  TensorCoord extent_;
  Layout layout_;
  std::vector<T> storage_;
};

template <int Rank>
std::ostream& operator<<(std::ostream& stream, const Coord<Rank>& coord) {
  for (int axis = 0; axis < Rank; ++axis) stream << (axis == 0 ? "(" : ", ") << coord[axis];
  return stream << ')';
}

/// A line for each row, with commas between the values. The stream's width applies to each of them.
template <class T, class Layout>
std::ostream& operator<<(std::ostream& stream, const TensorView<T, Layout>& view) {
  const std::streamsize width = stream.width(0);
  for (int64_t row = 0; row < view.extent(0); ++row) {
    for (int64_t column = 0; column < view.extent(1); ++column) {
      stream << (column > 0 ? ", " : row > 0 ? ",\n" : "");
      stream.width(width);
      if constexpr (std::is_arithmetic_v<T>) {
        stream << +view.at({row, column});  // 8-bit integers are numbers, not characters
      } else {
        stream << float(view.at({row, column}));
      }
    }
  }
  return stream;
}

}  // namespace falchion
