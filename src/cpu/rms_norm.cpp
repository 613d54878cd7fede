#include <cmath>
#include <span>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

/// Independent lanes vectorise without reordering any sum. FP64 keeps rows of any length accurate.
double sum_of_squares(std::span<const float> values) {
  constexpr size_t kLanes = 16;
  double lanes[kLanes] = {};
  size_t first = 0;
  for (; first + kLanes <= values.size(); first += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) lanes[i] += double{values[first + i]} * values[first + i];
  }
  double total = 0;
  for (const float value : values.subspan(first)) total += double{value} * value;
  for (const double lane : lanes) total += lane;
  return total;
}

}  // namespace

void rms_norm(const NormParams& params) {
  const int64_t width = params.x.width;
  std::vector<float> gain(width, 1.0F);
  if (params.weight.data) {
    load_row(params.weight, 0, gain.data());
    for (float& value : gain) value += params.weight_offset;
  }

  parallel_for(params.x.count, width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(width);
    for (int64_t row = begin; row < end; ++row) {
      load_row(params.x, row, values.data());
      const double scale = 1 / std::sqrt(sum_of_squares(values) / double(width) + params.eps);
      for (int64_t i = 0; i < width; ++i) values[i] = float(values[i] * scale) * gain[i];
      store_row(params.out, row, values.data());
    }
  });
}

}  // namespace falchion::detail::cpu
