// Rows of any type and stride, to and from the contiguous FP32 in which the CPU computes.
#pragma once

#include <array>
#include <cstring>

#include "common/formats/rows.hpp"
#include "core/formats.hpp"

namespace falchion::detail::cpu {

/// Calls visit<value>(), for a `value` that is among `Values`.
template <const auto& Values, size_t Index = 0, class T, class Visit>
void with_constant(T value, const Visit& visit) {
  if (value == Values[Index]) return visit.template operator()<Values[Index]>();
  if constexpr (Index + 1 < std::size(Values)) with_constant<Values, Index + 1>(value, visit);
}

/// For a format that is not an integer one.
void with_format(Format format, const auto& visit) { with_constant<kFloatFormats>(format, visit); }
void with_integer_format(Format format, const auto& visit) { with_constant<kIntegerFormats>(format, visit); }
void with_packed_format(Format format, const auto& visit) { with_constant<kPackedFormats>(format, visit); }
void with_dtype(DType dtype, const auto& visit) { with_constant<kDTypes>(dtype, visit); }

/// Calls visit(column, element) along a row of T. The contiguous case has a loop of its own, which vectorises.
template <class T, class Visit>
void for_each_element(const Rows& rows, int64_t row, const Visit& visit) {
  T* const first = reinterpret_cast<T*>(rows.row(row));
  const int64_t width = rows.width;
  const int64_t stride = rows.column_stride / int64_t{sizeof(T)};
  if (stride == 1) {
    for (int64_t i = 0; i < width; ++i) visit(i, first[i]);
  } else {
    for (int64_t i = 0; i < width; ++i) visit(i, first[i * stride]);
  }
}

template <class Visit>
void for_each_float(const Rows& rows, int64_t row, const Visit& visit) {
  if (rows.dtype == DType::kFloat32) for_each_element<float>(rows, row, visit);
  if (rows.dtype == DType::kFloat16) for_each_element<Float16>(rows, row, visit);
  if (rows.dtype == DType::kBFloat16) for_each_element<BFloat16>(rows, row, visit);
}

inline void load_row(const Rows& rows, int64_t row, float* values) {
  for_each_float(rows, row, [values](int64_t i, const auto& element) { values[i] = float(element); });
}

inline void store_row(const Rows& rows, int64_t row, const float* values) {
  for_each_float(rows, row, [values]<class T>(int64_t i, T& element) { element = T(values[i]); });
}

/// What each byte of T stands for: one value, or two of four bits.
template <class T>
inline constexpr auto kByteValues = [] {
  std::array<std::array<float, 8 / T::kWidth>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int i = 0; i < 8 / T::kWidth; ++i) {
      table[byte][i] = float(T::from_bits(byte >> i * T::kWidth & ((1 << T::kWidth) - 1)));
    }
  }
  return table;
}();

/// The values of a row of 4-bit or 8-bit codes.
template <class T>
void decode_bytes(const Rows& rows, int64_t row, float* values) {
  for_each_element<uint8_t>(rows, row, [values](int64_t i, uint8_t byte) {
    std::memcpy(values + i * (8 / T::kWidth), &kByteValues<T>[byte], sizeof(kByteValues<T>[byte]));
  });
}

}  // namespace falchion::detail::cpu
