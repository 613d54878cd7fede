#include <algorithm>

#include "common/formats/integer_packing.hpp"
#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

template <class Visit>
void for_each_pair(const PackParams& params, const Visit& visit) {
  with_constant<kFormatsWhere<has_units>>(params.layout.format, [&]<Format F>() {
    parallel_for(params.row_pairs(), 2 * params.layout.columns, [&](int64_t begin, int64_t end) {
      for (int64_t pair = begin; pair < end; ++pair) visit(Packer<F>(params, pair));
    });
  });
}

}  // namespace

void pack(const PackParams& params) {
  const int steps = int(params.layout.steps());
  for_each_pair(params, [steps](const auto& pair) {
    ScaleRange ranges[2];
    for (int i = 0; i < 4 * steps; ++i) pair.pack(i / 4, i % 4, ranges);
    for (int row = 0; row < 2; ++row) pair.record(row, ranges[row]);
  });
}

void unpack(const PackParams& params) {
  std::fill_n(params.plain.scale.data, params.plain.bytes_to_clear(), 0);
  const int steps = int(params.steps_to_unpack());
  for_each_pair(params, [steps](const auto& pair) {
    for (int i = 0; i < 4 * steps; ++i) pair.unpack(i / 4, i % 4);
  });
}

void copy(const CopyParams& params) {
  const auto& [from, to] = params;
  for (int64_t row = 0; row < to.count; ++row) {
    for (int64_t i = 0; i < to.width; ++i) {
      std::memcpy(to.row(row) + i * to.column_stride, from.row(row) + i * from.column_stride, bytes_of(to.dtype));
    }
  }
}

void copy_quantized(const QuantizedCopy& params) {
  const QuantizedRows& to = params.to;
  std::fill_n(to.data.data, params.codes_to_clear, 0);
  std::fill_n(to.scale.data, to.bytes_to_clear(), 0);
  parallel_for(to.data.count, to.data.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for_each_element<uint8_t>(params.from.data, row,
                                [codes = to.data.row(row), stride = to.data.column_stride](int64_t i, uint8_t code) {
                                  codes[i * stride] = code;
                                });
    }
  });
  with_format(to.format, [&]<Format F>() {
    if constexpr (!has_packed_layout(F)) {
      for (int64_t band = 0; band < params.bands(); ++band) {
        for (int64_t block = 0; block < to.blocks; ++block) params.copy_scale<F>(band, block);
      }
    }
  });
}

}  // namespace falchion::detail::cpu
