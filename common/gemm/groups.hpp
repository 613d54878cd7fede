// How a grouped product divides its tokens among the weight's matrices.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail {

/// Group g has the tokens from end g - 1, or 0, up to end g. Tokens after the last end belong to no group.
struct GroupOffsets {
  const int32_t* ends = nullptr;
  int64_t stride = 0;  ///< in elements
  int groups = 0;
  int tokens = 0;
};

}  // namespace falchion::detail
