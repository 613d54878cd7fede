// Descriptions of tensors for TMA.
#pragma once

#include "falchion/common/rows.hpp"
#include "falchion/common/tensor_map.hpp"

namespace falchion::detail::cuda {

/// Whether TMA can address these rows as one matrix.
bool is_tma_matrix(const Rows& rows);

/// A map of a 16-bit matrix whose boxes are `box_rows` rows of 128 bytes, under the 128-byte swizzle.
TensorMap swizzled_tile_map(const Rows& rows, int box_rows);

}  // namespace falchion::detail::cuda
