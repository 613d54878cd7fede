// Between the ecosystem's layout and the packed one.
#pragma once

#include "falchion/common/packing.hpp"
#include "grid.cuh"

namespace falchion::detail::quantize {

/// The first items are the lanes of every unit. After them, a warp surveys each row.
template <Format F>
FALCHION_DEVICE void pack(const PackParams& params) {
  const int64_t lanes = params.units() * kGroupLanes;
  for_each_item(lanes + params.padded_rows() * 32, [&](int64_t item) {
    if (item < lanes) return UnitMover<F>(params, item / kGroupLanes).pack(int(item % kGroupLanes));
    const RowSurvey<F> survey(params, (item - lanes) / 32);
    const ScaleRange mine = survey.scan(int(item % 32), 32);
    const ScaleRange range{__reduce_max_sync(ptx::kWholeWarp, mine.top),
                           __reduce_min_sync(ptx::kWholeWarp, mine.bottom)};
    if (item % 32 == 0) survey.record(range);
  });
}

template <Format F>
FALCHION_DEVICE void unpack(const PackParams& params) {
  for_each_cell(params.units(), kGroupLanes,
                [&](int64_t unit, int64_t lane) { UnitMover<F>(params, unit).unpack(int(lane)); });
}

}  // namespace falchion::detail::quantize
