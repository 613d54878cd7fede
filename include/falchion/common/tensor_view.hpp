// Tensors whose element type and layout are known at compile time. They own nothing.
#pragma once

#include "falchion/common/layout.hpp"
#include "falchion/common/narrow_float.hpp"

namespace falchion {
namespace detail {

template <class T>
inline constexpr bool kIsNibble = kSame<const T, const Float4E2M1FN>;

}  // namespace detail

/// Half of a byte. Writing it rewrites the whole byte, so two threads must not write neighbours at once.
template <class T>
class SubbyteReference {
 public:
  /// Even indices are low halves.
  FALCHION_HOST_DEVICE constexpr SubbyteReference(T* bytes, int64_t index)
      : byte_(bytes + (index >> 1)), shift_(int(index & 1) * 4) {}
  constexpr SubbyteReference(const SubbyteReference&) = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Float4E2M1FN get() const {
    return Float4E2M1FN::from_bits(byte_->bits() >> shift_ & 0xF);
  }
  FALCHION_HOST_DEVICE constexpr operator Float4E2M1FN() const { return get(); }
  FALCHION_HOST_DEVICE constexpr explicit operator float() const { return float(get()); }

  FALCHION_HOST_DEVICE constexpr SubbyteReference& operator=(Float4E2M1FN value) {
    *byte_ = Float4E2M1FN::from_bits((byte_->bits() & ~(0xF << shift_)) | (value.bits() & 0xF) << shift_);
    return *this;
  }
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it copies the value, as a reference would
  FALCHION_HOST_DEVICE constexpr SubbyteReference& operator=(const SubbyteReference& other) {
    *this = other.get();
    return *this;
  }

 private:
  T* byte_;
  int shift_;
};

/// A pointer and a layout. 4-bit elements lie two to a byte, and the pointer is to bytes.
template <class T, class LayoutType>
class TensorRef {
 public:
  using Element = T;
  using Layout = LayoutType;
  using TensorCoord = typename Layout::TensorCoord;
  using Reference = detail::Either<detail::kIsNibble<T>, SubbyteReference<T>, T&>;
  static constexpr int kRank = Layout::kRank;

  constexpr TensorRef() = default;
  FALCHION_HOST_DEVICE constexpr TensorRef(T* data, const Layout& layout) : data_(data), layout_(layout) {}

  /// A read-only reference to the same elements.
  template <class Mutable>
    requires detail::kSame<const Mutable, T>
  FALCHION_HOST_DEVICE constexpr TensorRef(const TensorRef<Mutable, Layout>& other)
      : data_(other.data_), layout_(other.layout_), starts_high_(other.starts_high_) {}

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool good() const { return data_ != nullptr; }
  /// The first element, or the byte that holds it.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr T* data() const { return data_; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr const Layout& layout() const { return layout_; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr auto stride() const { return layout_.stride(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t stride(int index) const { return layout_.stride(index); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t offset(const TensorCoord& coord) const { return layout_(coord); }

  /// The element at an offset.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Reference data(int64_t offset) const {
    if constexpr (detail::kIsNibble<T>) {
      return {data_, offset + starts_high_};
    } else {
      return data_[offset];
    }
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Reference at(const TensorCoord& coord) const {
    return data(offset(coord));
  }
  FALCHION_HOST_DEVICE constexpr Reference operator[](const TensorCoord& coord) const { return at(coord); }

  FALCHION_HOST_DEVICE constexpr TensorRef& add_pointer_offset(int64_t elements) {
    if constexpr (detail::kIsNibble<T>) {
      elements += starts_high_;
      starts_high_ = (elements & 1) != 0;
      elements >>= 1;
    }
    data_ += elements;
    return *this;
  }
  /// In an interleaved or swizzled layout `coord` must start a group or a tile. TensorView::subview() has no such rule.
  FALCHION_HOST_DEVICE constexpr TensorRef& add_coord_offset(const TensorCoord& coord) {
    return add_pointer_offset(offset(coord));
  }

 private:
  template <class, class>
  friend class TensorRef;

  T* data_ = nullptr;
  Layout layout_;
  bool starts_high_ = false;  // the first element is the high half of its byte
};

/// A TensorRef and an extent.
template <class T, class LayoutType>
class TensorView {
 public:
  using Element = T;
  using Layout = LayoutType;
  using Ref = TensorRef<T, Layout>;
  using TensorCoord = typename Ref::TensorCoord;
  using Reference = typename Ref::Reference;
  static constexpr int kRank = Layout::kRank;

  constexpr TensorView() = default;
  FALCHION_HOST_DEVICE constexpr TensorView(const Ref& ref, const TensorCoord& extent) : whole_(ref), extent_(extent) {}
  FALCHION_HOST_DEVICE constexpr TensorView(T* data, const Layout& layout, const TensorCoord& extent)
      : TensorView(Ref(data, layout), extent) {}

  /// A read-only view of the same elements.
  template <class Mutable>
    requires detail::kSame<const Mutable, T>
  FALCHION_HOST_DEVICE constexpr TensorView(const TensorView<Mutable, Layout>& other)
      : whole_(other.whole_), origin_(other.origin_), extent_(other.extent_) {}

  /// Starts at this view's first element, by TensorRef::add_coord_offset().
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Ref ref() const { return Ref(whole_).add_coord_offset(origin_); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool good() const { return whole_.good(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr T* data() const { return ref().data(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr const Layout& layout() const { return whole_.layout(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr auto stride() const { return whole_.stride(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t stride(int index) const { return whole_.stride(index); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr const TensorCoord& extent() const { return extent_; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t extent(int axis) const { return extent_[axis]; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t size() const { return extent_.product(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t capacity() const { return layout().capacity(extent_); }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool contains(const TensorCoord& coord) const {
    bool inside = true;
    for (int axis = 0; axis < kRank; ++axis) inside &= coord[axis] >= 0 && coord[axis] < extent_[axis];
    return inside;
  }

  /// Unchecked: the view must contain `coord`.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr Reference at(const TensorCoord& coord) const {
    return whole_.at(origin_ + coord);
  }
  FALCHION_HOST_DEVICE constexpr Reference operator[](const TensorCoord& coord) const { return at(coord); }

  /// The part of this view that lies within `extent` of `location`. It is empty if there is none.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr TensorView subview(const TensorCoord& extent,
                                                                  const TensorCoord& location = {}) const {
    TensorView part = *this;
    for (int axis = 0; axis < kRank; ++axis) {
      const auto clip = [&](int64_t index) { return detail::lesser(detail::greater(index, 0), extent_[axis]); };
      part.origin_[axis] += clip(location[axis]);
      part.extent_[axis] = detail::greater(clip(location[axis] + extent[axis]) - clip(location[axis]), 0);
    }
    return part;
  }

 private:
  template <class, class>
  friend class TensorView;

  // A sub-view keeps its origin as a position, since moving the pointer is wrong within a group or a tile.
  Ref whole_;
  TensorCoord origin_;
  TensorCoord extent_;
};

}  // namespace falchion
