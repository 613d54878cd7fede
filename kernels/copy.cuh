// Copies between any two layouts and floating-point types, for tensors that the tuned kernels cannot address.
#pragma once

#include "grid.cuh"

namespace falchion::detail {

/// An absent source reads as zeros.
template <CopyConfig C>
FALCHION_DEVICE void copy(const CopyParams& params) {
  using From = TypeOf<C.from>;
  using To = TypeOf<C.to>;
  for_each_cell(params.to.count, params.to.width, [&](int64_t row, int64_t column) {
    const auto address = [&](const Rows& rows) { return rows.row(row) + column * rows.column_stride; };
    const From value = params.from.data ? *reinterpret_cast<const From*>(address(params.from)) : From{};
    To& result = *reinterpret_cast<To*>(address(params.to));
    if constexpr (kSame<From, To>) {
      result = value;
    } else {
      result = To(float(value));
    }
  });
}

}  // namespace falchion::detail
