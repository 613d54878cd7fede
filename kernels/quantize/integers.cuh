// Between dense rows and integer formats. A thread takes runs of eight values, and no run crosses a block.
#pragma once

#include "chunk.cuh"
#include "common/formats/integers.hpp"
#include "grid.cuh"

namespace falchion::detail::quantize {

/// A run in both forms. If `Aligned`, every run is whole and moves as one vector.
template <Format F, DType D, bool Aligned>
class IntegerRun {
  using T = TypeOf<D>;
  using Values = Chunk<T, kIntegerRun>;
  static constexpr int kPerByte = FormatTraits<F>::kPerByte;
  static constexpr int kBits = 8 / kPerByte;
  using Codes = Either<kPerByte == 2, uint32_t, uint64_t>;

 public:
  FALCHION_DEVICE IntegerRun(const QuantizeParams& params, int64_t row, int64_t column)
      : params_(params),
        values_(params.dense.row(row) + column * params.dense.column_stride),
        codes_(params.quantized.data.row(row) + column / kPerByte * params.quantized.data.column_stride),
        length_(int(lesser(params.dense.width - column, kIntegerRun))) {}

  /// Past the end of the row they are zeros.
  FALCHION_DEVICE void load_values(float (&values)[kIntegerRun]) const {
    Values vector;
    if constexpr (Aligned) vector = *reinterpret_cast<const Values*>(values_);
    FALCHION_UNROLL
    for (int i = 0; i < kIntegerRun; ++i) values[i] = Aligned ? vector[i] : i < length_ ? float(value(i)) : 0;
  }

  FALCHION_DEVICE void quantize(const float (&values)[kIntegerRun], IntegerBlock block) const {
    Codes codes = 0;
    FALCHION_UNROLL
    for (int i = 0; i < kIntegerRun; ++i) codes |= Codes(block.code_of<F>(values[i])) << i * kBits;
    if constexpr (Aligned) {
      *reinterpret_cast<Codes*>(codes_) = codes;
    } else {
      for (int i = 0; i < length_ / kPerByte; ++i) byte(i) = uint8_t(codes >> 8 * i);
    }
  }

  FALCHION_DEVICE void dequantize(IntegerBlock block) const {
    Codes codes = Aligned ? *reinterpret_cast<const Codes*>(codes_) : 0;
    const auto value_at = [&, values = IntegerValues(block, D)](int i) {
      return values(uint32_t(codes >> i * kBits) & info_of(F).largest_code());
    };
    if constexpr (Aligned) {
      *reinterpret_cast<Values*>(values_) = Values::from(value_at);
    } else {
      for (int i = 0; i < length_ / kPerByte; ++i) codes |= Codes{byte(i)} << 8 * i;
      for (int i = 0; i < length_; ++i) value(i) = T(value_at(i));
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE T& value(int i) const {
    return *reinterpret_cast<T*>(values_ + i * params_.dense.column_stride);
  }
  [[nodiscard]] FALCHION_DEVICE uint8_t& byte(int i) const { return codes_[i * params_.quantized.data.column_stride]; }

  const QuantizeParams& params_;
  uint8_t* values_;
  uint8_t* codes_;
  int length_;
};

/// Neighbouring lanes share a block. They read it twice, the second time from the cache.
template <Format F, DType D, bool Aligned>
FALCHION_DEVICE void quantize_integers(const QuantizeParams& params) {
  constexpr int kLanes = integer_block_lanes(F);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const QuantizedRows& q = params.quantized;
  const int64_t item = (int64_t{blockIdx.x} * kPlainThreads + threadIdx.x) / kLanes;
  const int64_t row = item / q.blocks;
  const int64_t index = item % q.blocks;
  const int lane = int(threadIdx.x % kLanes);
  const int64_t size = info_of(F).one_scale_per_row() ? params.dense.width : info_of(F).block;
  const bool inside = row < params.dense.count;  // the others stay for the shuffles
  const int64_t end = inside ? lesser((index + 1) * size, params.dense.width) : 0;
  const auto for_each_run = [&](auto visit) {
    for (int64_t column = index * size + lane * kIntegerRun; column < end; column += kLanes * kIntegerRun) {
      const IntegerRun<F, D, Aligned> run(params, row, column);
      float values[kIntegerRun];
      run.load_values(values);
      visit(run, values);
    }
  };

  Extremes extremes;
  for_each_run([&](const auto& /*run*/, const auto& values) {
    FALCHION_UNROLL
    for (int i = 0; i < kIntegerRun; ++i) extremes.add(values[i]);
  });
  FALCHION_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    extremes.below = greater(extremes.below, __shfl_xor_sync(~0U, extremes.below, distance));
    extremes.above = greater(extremes.above, __shfl_xor_sync(~0U, extremes.above, distance));
  }
  const IntegerBlock block = IntegerBlock::choose<F>(extremes, q);
  if (inside && lane == 0) block.store(q, row, index);
  for_each_run([&](const auto& run, const auto& values) { run.quantize(values, block); });
}

template <Format F, DType D, bool Aligned>
FALCHION_DEVICE void dequantize_integers(const QuantizeParams& params) {
  for_each_cell(params.dense.count, ceil_div(params.dense.width, kIntegerRun), [&](int64_t row, int64_t run) {
    const int64_t index = info_of(F).one_scale_per_row() ? 0 : run / integer_block_lanes(F);
    IntegerRun<F, D, Aligned>(params, row, run * kIntegerRun)
        .dequantize(IntegerBlock::load<F>(params.quantized, row, index));
  });
}

}  // namespace falchion::detail::quantize
