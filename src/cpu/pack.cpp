#include <algorithm>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

template <Format F, class Move>
void for_each_lane(const PackParams& params, const Move& move) {
  parallel_for(params.units(), int64_t{kGroupRows} * kStepColumns, [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const UnitMover<F> mover(params, unit);
      for (int lane = 0; lane < kGroupLanes; ++lane) move(mover, lane);
    }
  });
}

}  // namespace

void pack(const PackParams& params) {
  with_packed_format(params.layout.format, [&]<Format F>() {
    for_each_lane<F>(params, [](const UnitMover<F>& mover, int lane) { mover.pack(lane); });
    parallel_for(params.padded_rows(), params.layout.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const RowSurvey<F> survey(params, row);
        survey.record(survey.scan(0, 1));
      }
    });
  });
}

void unpack(const PackParams& params) {
  std::fill_n(params.plain.scale.data, params.plain.bytes_to_clear(), 0);
  with_packed_format(params.layout.format, [&]<Format F>() {
    for_each_lane<F>(params, [](const UnitMover<F>& mover, int lane) { mover.unpack(lane); });
  });
}

}  // namespace falchion::detail::cpu
