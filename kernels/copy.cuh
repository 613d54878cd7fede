// Copies between any two layouts, for tensors that the tuned kernels cannot address.
#pragma once

#include "grid.cuh"

namespace falchion::detail {

template <DType D>
FALCHION_DEVICE void copy(const CopyParams& params) {
  for_each_cell(params.to.count, params.to.width, [&](int64_t row, int64_t column) {
    const auto element = [&](const Rows& rows) {
      return reinterpret_cast<TypeOf<D>*>(rows.row(row) + column * rows.column_stride);
    };
    *element(params.to) = *element(params.from);
  });
}

}  // namespace falchion::detail
