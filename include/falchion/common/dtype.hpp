// The element types of tensors.
#pragma once

#include "falchion/common/narrow_float.hpp"

namespace falchion {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kFloat8E8M0FNU,
  kFloat4E2M1FNx2,  ///< two codes in a byte, the first in its low half; shapes and strides count bytes
  kUint8,
  kInt8,
  kInt32,
  kInt64,    ///< for indices alone: nothing computes in it
  kUint4x2,  ///< for the codes of INT4 formats alone: two in a byte, as kFloat4E2M1FNx2
};

FALCHION_HOST_DEVICE constexpr int bytes_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    default: return 1;
  }
}

namespace detail {

inline constexpr DType kDTypes[] = {
    DType::kFloat32,       DType::kFloat16,        DType::kBFloat16, DType::kFloat8E4M3FN, DType::kFloat8E5M2,
    DType::kFloat8E8M0FNU, DType::kFloat4E2M1FNx2, DType::kUint8,    DType::kInt8,         DType::kInt32};

/// The types of dense activations, weights and results.
FALCHION_HOST_DEVICE constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

FALCHION_HOST_DEVICE constexpr bool is_integer(DType dtype) {
  return dtype == DType::kUint8 || dtype == DType::kInt8 || dtype == DType::kInt32;
}

template <class T>
inline constexpr bool kIsInteger = kSame<T, int32_t> || kSame<T, int8_t> || kSame<T, uint8_t>;

template <DType D>
FALCHION_HOST_DEVICE constexpr auto zero_of() {
  if constexpr (D == DType::kFloat32) return float{};
  if constexpr (D == DType::kFloat16) return Float16{};
  if constexpr (D == DType::kBFloat16) return BFloat16{};
  if constexpr (D == DType::kFloat8E4M3FN) return Float8E4M3FN{};
  if constexpr (D == DType::kFloat8E5M2) return Float8E5M2{};
  if constexpr (D == DType::kFloat8E8M0FNU) return Float8E8M0FNU{};
  if constexpr (D == DType::kFloat4E2M1FNx2) return Float4E2M1FN{};
  if constexpr (D == DType::kUint8 || D == DType::kUint4x2) return uint8_t{};
  if constexpr (D == DType::kInt8) return int8_t{};
  if constexpr (D == DType::kInt32) return int32_t{};
}

/// The C++ type of one value of a DType.
template <DType D>
using TypeOf = decltype(zero_of<D>());

}  // namespace detail
}  // namespace falchion
