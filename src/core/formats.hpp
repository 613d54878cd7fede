// Lists of formats, derived from the table in format.hpp.
#pragma once

#include <array>
#include <cstddef>

#include "common/formats/packed_layout.hpp"

namespace falchion::detail {

/// Every format for which Has(format) is true, in the table's order.
template <auto Has>
inline constexpr auto kFormatsWhere = [] {
  constexpr auto kCollect = [](Format* found) {
    std::size_t count = 0;
    for (uint8_t row = 0; info_of(Format{row}).name != nullptr; ++row) {
      if (!Has(Format{row})) continue;
      if (found != nullptr) found[count] = Format{row};
      ++count;
    }
    return count;
  };
  std::array<Format, kCollect(nullptr)> formats{};
  kCollect(formats.data());
  return formats;
}();

constexpr bool is_any_format(Format /*format*/) { return true; }
constexpr bool is_float_format(Format format) { return !is_integer_format(format); }

inline constexpr auto kFormats = kFormatsWhere<is_any_format>;
inline constexpr auto kPackedFormats = kFormatsWhere<has_packed_layout>;
inline constexpr auto kIntegerFormats = kFormatsWhere<is_integer_format>;
inline constexpr auto kFloatFormats = kFormatsWhere<is_float_format>;

}  // namespace falchion::detail
