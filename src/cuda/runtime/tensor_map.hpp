// Descriptions of tensors for TMA.
#pragma once

#include "common/params/tensor_map.hpp"
#include "core/strides.hpp"

namespace falchion::detail::cuda {

bool tma_can_address(const Stack& stack);

/// A map whose boxes are `box_rows` rows of 128 or 64 bytes, under the swizzle of that size. FP32 arrives as TF32.
TensorMap swizzled_tile_map(const Stack& stack, int box_rows, int box_row_bytes = 128);

}  // namespace falchion::detail::cuda
