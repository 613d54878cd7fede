#pragma once

#include "falchion/common/base.hpp"

namespace falchion::detail {

/// The driver's CUtensorMap: how TMA addresses a tensor.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

}  // namespace falchion::detail
