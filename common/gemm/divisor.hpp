// Division by a number that the host knows.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail {

/// A GPU has no integer division, and takes some twenty dependent instructions for one. This takes a multiplication
/// and a shift, by Granlund and Montgomery's method, and is exact for every 32-bit dividend.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;  ///< 2^(32 + shift) / value, rounded up, without its leading bit
  uint32_t shift;

  /// `value` is at least 1.
  FALCHION_HOST_DEVICE static constexpr Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while (uint64_t{1} << shift < value) ++shift;
    return {value, uint32_t((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  FALCHION_HOST_DEVICE friend constexpr uint32_t operator/(uint32_t dividend, Divisor by) {
    return uint32_t(((uint64_t{dividend} * by.multiplier >> 32) + dividend) >> by.shift);
  }
  FALCHION_HOST_DEVICE friend constexpr uint32_t operator%(uint32_t dividend, Divisor by) {
    return dividend - dividend / by * by.value;
  }
};

}  // namespace falchion::detail
