#include "falchion/tensor.hpp"

#include <algorithm>
#include <ostream>

#include "core/check.hpp"

namespace falchion {

Dims::Dims(std::span<const int64_t> values) : size_(int(values.size())) {
  detail::Check("tensor").value(values.size() <= kMaxRank, "the limit is ", kMaxRank, " dimensions, but there are ",
                                values.size());
  std::ranges::copy(values, values_.begin());
}

int64_t Dims::product() const {
  int64_t product = 1;
  bool overflow = false;
  for (const int64_t value : *this) overflow |= __builtin_mul_overflow(product, value, &product);
  detail::Check("tensor").value(!overflow, "shape ", *this, " has 2^63 elements or more");
  return product;
}

TensorSpan TensorSpan::contiguous(const void* data, DType dtype, const Dims& shape, Device device) {
  Dims strides = shape;
  uint64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = int64_t(stride);
    stride *= shape[axis];
  }
  return {const_cast<void*>(data), dtype, shape, strides, device};
}

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kFloat8E4M3FN: return "float8_e4m3fn";
    case DType::kFloat8E5M2: return "float8_e5m2";
    case DType::kFloat8E8M0FNU: return "float8_e8m0fnu";
    case DType::kFloat4E2M1FNx2: return "float4_e2m1fn_x2";
    case DType::kUint8: return "uint8";
    case DType::kInt8: return "int8";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
    case DType::kUint4x2: return "uint4_x2";
  }
  return "an unknown type";
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.kind == Device::Kind::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << (dims.size() == 1 ? ",)" : ")");
}

}  // namespace falchion
