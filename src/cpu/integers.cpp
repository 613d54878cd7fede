// Integer formats: quantizing, and the values of their codes.
#include "cpu/integers.hpp"

#include <span>
#include <vector>

#include "common/formats/integers.hpp"
#include "core/column_order.hpp"
#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

/// Calls visit(block, first column, end) along a row. One of no columns may still have a scale.
template <class Visit>
void for_each_block(Format format, int64_t columns, const Visit& visit) {
  const int64_t size = info_of(format).one_scale_per_row() ? columns : info_of(format).block;
  for (int64_t block = 0; block < blocks_along(columns, info_of(format).block); ++block) {
    visit(block, block * size, lesser((block + 1) * size, columns));
  }
}

/// A byte for each code of a row.
void load_codes(const Rows& data, int64_t row, Format format, uint8_t* codes) {
  if (info_of(format).elements_per_byte() == 1) {
    return for_each_element<uint8_t>(data, row, [codes](int64_t i, uint8_t byte) { codes[i] = byte; });
  }
  for_each_element<uint8_t>(data, row, [codes](int64_t i, uint8_t byte) {
    codes[2 * i] = byte & 15;
    codes[2 * i + 1] = byte >> 4;
  });
}

/// Those of a packed row, padding included.
template <Format F>
void load_packed_codes(const OperandMatrix& matrix, int row, uint8_t* codes) {
  using Codes = LaneCodes<F>;
  constexpr int kBits = 8 / FormatTraits<F>::kPerByte;
  const PackedLayout layout = matrix.operand().packed_layout();
  const IntegerUnit unit = layout.integer_unit();
  const uint8_t* const units = matrix.units(row);
  for (int64_t step = 0; step < layout.steps(); ++step, codes += kStepColumns) {
    const uint8_t* const from = units + step / 2 * unit.bytes() + unit.codes_offset(int(step % 2));
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto lane = Codes::load(from, row % kGroupRows / 2 * 4 + quarter);
      FALCHION_UNROLL
      for (int octet = 0; octet < kStepColumns / 8; ++octet) {
        const int r = octet % 2 * 2 + row % 2;
        const uint32_t word =
            lane.word(Codes::word_of(octet / 2, r)) >> Codes::place_of(octet / 2, r) * (kBits == 4 ? 4 : 16);
        codes[8 * octet + 2 * quarter] = word & info_of(F).largest_code();
        codes[8 * octet + 2 * quarter + 1] = word >> (kBits == 4 ? 16 : 8) & info_of(F).largest_code();
      }
    }
  }
}

template <Format F>
IntegerBlock block_of(const OperandMatrix& matrix, int row, int64_t block) {
  const GemmOperand& operand = matrix.operand();
  const PackedLayout layout = operand.packed_layout();
  const auto at = [&](const uint8_t* scale, const uint8_t* zero_point) {
    return IntegerBlock{scale_value<F>(scale, layout.scale),
                        layout.has_zero_points ? *zero_point : info_of(F).symmetric_zero_point()};
  };
  if (!operand.is_packed) {
    return at(matrix.scales(row) + block * operand.scale.column_stride,
              matrix.zero_points(row) + block * operand.integers.zero_point.column_stride);
  }
  if constexpr (info_of(F).one_scale_per_row()) {
    return at(matrix.packed() + layout.row_scale_offset(row), matrix.packed() + layout.row_zero_point_offset(row));
  } else {
    const IntegerUnit unit{F, layout.scale, layout.has_zero_points};
    const uint8_t* const first = matrix.units(row) + block / unit.blocks() * unit.bytes();
    const int index = int(block % unit.blocks());
    return at(first + unit.scale_offset(index, row % kGroupRows),
              first + unit.zero_point_offset(index, row % kGroupRows));
  }
}

template <Format F>
void decode_row(const OperandMatrix& matrix, int row, uint8_t* codes, float* values) {
  const GemmOperand& operand = matrix.operand();
  const DType type = operand.integers.value_type;
  if (operand.is_packed) {
    load_packed_codes<F>(matrix, row, codes);
  } else {
    load_codes({const_cast<uint8_t*>(matrix.data(row)), 1, operand.data.width, operand.data.column_stride}, 0, F,
               codes);
  }
  for_each_block(F, operand.columns, [&](int64_t block, int64_t first, int64_t end) {
    const IntegerValues value_of(block_of<F>(matrix, row, block), type);
    for (int64_t i = first; i < end; ++i) values[i] = value_of(codes[i]);
  });
  const std::span all(values, operand.columns);
  if (type == DType::kFloat16) {
    for (float& value : all) value = float(Float16(value));
  } else if (type == DType::kBFloat16) {
    for (float& value : all) value = float(BFloat16(value));
  }
}

/// Calls visit<F>(row, values, codes) for every row, with room for one row of each.
template <class Visit>
void for_each_row(const QuantizeParams& params, const Visit& visit) {
  with_integer_format(params.quantized.format, [&]<Format F>() {
    parallel_for(params.dense.count, params.dense.width, [&](int64_t begin, int64_t end) {
      std::vector<float> values(params.dense.width);
      std::vector<uint8_t> codes(params.dense.width);
      for (int64_t row = begin; row < end; ++row) visit.template operator()<F>(row, values.data(), codes.data());
    });
  });
}

template <class T>
void gather_row(const GatherParams& params, int64_t row, const int32_t* order) {
  const uint8_t* const from = params.from.row(row);
  for_each_element<T>(params.to, row, [&](int64_t i, T& element) {
    const bool inside = order[i] >= 0 && order[i] < params.from.width;
    element = inside ? read_at<T>(from + order[i] * params.from.column_stride) : T(~0U);  // NaN in every type
  });
}

}  // namespace

void decode_integer_rows(const OperandMatrix& matrix, int first, int count, float* values, int64_t pitch) {
  std::vector<uint8_t> codes(matrix.operand().packed_layout().steps() * kStepColumns);
  with_integer_format(matrix.operand().format, [&]<Format F>() {
    const auto decode = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) decode_row<F>(matrix, int(first + i), codes.data(), values + i * pitch);
    };
    run_vectorised(decode, 0, count);
  });
}

void quantize_integers(const QuantizeParams& params) {
  const QuantizedRows& q = params.quantized;
  for_each_row(params, [&]<Format F>(int64_t row, float* values, uint8_t* codes) {
    load_row(params.dense, row, values);
    for_each_block(F, params.dense.width, [&](int64_t index, int64_t first, int64_t end) {
      Extremes extremes;
      for (int64_t i = first; i < end; ++i) extremes.add(values[i]);
      const IntegerBlock block = IntegerBlock::choose<F>(extremes, q);
      block.store(q, row, index);
      for (int64_t i = first; i < end; ++i) codes[i] = uint8_t(block.code_of<F>(values[i]));
    });
    for_each_element<uint8_t>(q.data, row, [codes](int64_t i, uint8_t& byte) {
      byte = FormatTraits<F>::kPerByte == 2 ? codes[2 * i] | codes[2 * i + 1] << 4 : codes[i];
    });
  });
}

void dequantize_integers(const QuantizeParams& params) {
  const QuantizedRows& q = params.quantized;
  for_each_row(params, [&]<Format F>(int64_t row, float* values, uint8_t* codes) {
    load_codes(q.data, row, F, codes);
    for_each_block(F, params.dense.width, [&](int64_t block, int64_t first, int64_t end) {
      const IntegerValues value_of(IntegerBlock::load<F>(q, row, block), params.dense.dtype);
      for (int64_t i = first; i < end; ++i) values[i] = value_of(codes[i]);
    });
    store_row(params.dense, row, values);
  });
}

void gemm_in_order(const GemmProblem& problem) {
  if (!problem.b.integers.has_column_order) return gemm(problem);
  std::vector<uint8_t> tokens(GatheredProduct::bytes_for(problem));
  const GatheredProduct gathered(problem, tokens.data());
  const GatherParams& params = gathered.gather;
  const GroupOffsets& groups = params.groups;
  parallel_for(params.to.count, params.to.width, [&](int64_t begin, int64_t end) {
    int group = 0;
    for (int64_t row = begin; row < end; ++row) {
      while (group < groups.groups && groups.ends[group * groups.stride] <= row) ++group;
      if (groups.ends && group == groups.groups) return;
      const int32_t* const order = params.order(groups.ends ? group : row / params.matrix_rows);
      bytes_of(params.to.dtype) == 2 ? gather_row<uint16_t>(params, row, order)
                                     : gather_row<uint32_t>(params, row, order);
    }
  });
  gemm(gathered.product);
}

}  // namespace falchion::detail::cpu
