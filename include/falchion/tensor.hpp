// The views through which operations take the caller's tensors.
#pragma once

#include <array>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

#include "falchion/common/dtype.hpp"

namespace falchion {

struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }

  bool operator==(const Device&) const = default;
};

/// A cudaStream_t or CUstream of the device's primary context. Null is the default stream. The CPU ignores it.
using Stream = void*;

/// Sizes or strides: up to kMaxRank numbers.
class Dims {
 public:
  Dims() = default;
  explicit Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return begin() + size_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  [[nodiscard]] int64_t back() const { return values_[size_ - 1]; }
  [[nodiscard]] int64_t product() const;

  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// A strided tensor whose type and rank are known at run time. Operations never write to their inputs.
struct TensorSpan {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  ///< in elements; they may be zero or negative
  Device device;

  /// A row-major tensor with no gaps.
  static TensorSpan contiguous(const void* data, DType dtype, const Dims& shape, Device device = Device::cpu());
};

/// The name that PyTorch gives the type, such as "bfloat16".
std::string_view name_of(DType dtype);

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

}  // namespace falchion
