// The steps before and after a mixture of experts' two products.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

int expert_of(const MoeParams& params, int slot) {
  const uint8_t* const address = params.id_address(slot);
  const int64_t id = params.ids.dtype == DType::kInt64 ? *reinterpret_cast<const int64_t*>(address)
                                                       : *reinterpret_cast<const int32_t*>(address);
  return id >= 0 && id < params.experts ? int(id) : MoeParams::kSkipped;
}

}  // namespace

void route_tokens(const MoeParams& params) {
  // A counting sort. Each expert's entry starts at its first position, and so finishes at its end.
  std::vector<int> ids(params.slots);
  std::vector<int32_t> sizes(params.experts);
  for (int slot = 0; slot < params.slots; ++slot) {
    ids[slot] = expert_of(params, slot);
    if (ids[slot] != MoeParams::kSkipped) ++sizes[ids[slot]];
  }
  std::exclusive_scan(sizes.begin(), sizes.end(), params.ends, 0);
  for (int slot = 0; slot < params.slots; ++slot) {
    params.positions[slot] = ids[slot] == MoeParams::kSkipped ? MoeParams::kSkipped : params.ends[ids[slot]]++;
  }

  parallel_for(params.slots, params.x.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(params.x.width);
    std::vector<float> weights(params.top_k);
    for (int64_t slot = begin; slot < end; ++slot) {
      if (params.positions[slot] == MoeParams::kSkipped) continue;
      load_row(params.x, slot / params.top_k, values.data());
      store_row(params.gathered, params.positions[slot], values.data());
      if (!params.weights_on_input) continue;
      load_row(params.weights, slot / params.top_k, weights.data());
      params.input_weights[params.positions[slot]] = weights[slot % params.top_k];
    }
  });
}

void rescale_rows(const RescaleParams& params) {
  parallel_for(params.rows(), params.from.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(params.from.width);
    for (int64_t row = begin; row < end; ++row) {
      load_row(params.from, row, values.data());
      uint32_t peak = 0;
      for (const float value : values) peak = greater(peak, magnitude_bits(value));
      const int exponent = RescaleParams::exponent_for(peak);
      for (float& value : values) value *= power_of_two(-exponent);
      store_row(params.to, row, values.data());
      params.scales[row] = power_of_two(exponent);
    }
  });
}

void combine_experts(const MoeParams& params) {
  const int64_t width = params.out.width;
  parallel_for(params.out.count, width * params.top_k, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(params.top_k, 1);
    std::vector<float> values(width);
    std::vector<float> sums(width);
    for (int64_t token = begin; token < end; ++token) {
      if (!params.weights_on_input) load_row(params.weights, token, weights.data());
      std::ranges::fill(sums, 0.0F);
      for (int choice = 0; choice < params.top_k; ++choice) {
        const int position = params.positions[token * params.top_k + choice];
        if (position == MoeParams::kSkipped) continue;
        load_row(params.projected, position, values.data());
        for (int64_t j = 0; j < width; ++j) sums[j] += weights[choice] * values[j];
      }
      store_row(params.out, token, sums.data());
    }
  });
}

void clear_ungrouped_rows(const UngroupedRows& params) {
  const int first = params.largest_end();
  if (first == params.out.count) return;
  const std::vector<float> zeros(params.out.width);
  for (int64_t row = first; row < params.out.count; ++row) store_row(params.out, row, zeros.data());
}

}  // namespace falchion::detail::cpu
