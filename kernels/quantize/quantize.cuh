// Between dense and block-scaled tensors. A thread takes a whole block, so no two threads need to talk.
#pragma once

#include "chunk.cuh"
#include "falchion/common/block_scale.hpp"
#include "grid.cuh"

namespace falchion::detail::quantize {

template <QuantizeConfig C>
struct Block : FormatTraits<C.format> {
  using Values = Chunk<TypeOf<C.dense>, FormatTraits<C.format>::kBlock>;
  using Codes = Chunk<uint8_t, FormatTraits<C.format>::kBlockBytes>;

  FALCHION_DEVICE static Values load(const Rows& dense, int64_t row, int64_t block) {
    return Values::template load<C.aligned>(dense, dense.row(row), block * Block::kBlock);
  }

  FALCHION_DEVICE static uint32_t peak_bits(const Values& values) {
    uint32_t peak = 0;
    FALCHION_UNROLL
    for (int i = 0; i < Block::kBlock; ++i) peak = greater(peak, magnitude_bits(values[i]));
    return peak;
  }
};

/// Gathers the tensor's largest magnitude in the global scale's own four bytes, which must start as zero.
template <QuantizeConfig C>
FALCHION_DEVICE void find_peak(const QuantizeParams& params) {
  __shared__ uint32_t cta_peak;
  if (threadIdx.x == 0) cta_peak = 0;
  __syncthreads();

  uint32_t peak = 0;
  for_each_cell(params.dense.count, params.quantized.blocks, [&](int64_t row, int64_t block) {
    peak = greater(peak, Block<C>::peak_bits(Block<C>::load(params.dense, row, block)));
  });
  peak = __reduce_max_sync(ptx::kWholeWarp, peak);
  if (threadIdx.x % 32 == 0) atomicMax(&cta_peak, peak);
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(params.quantized.global_scale.data), cta_peak);
}

/// Replaces what find_peak() left with the global scale.
template <QuantizeConfig C>
FALCHION_DEVICE void peak_to_global_scale(const QuantizeParams& params) {
  for_each_item(1, [&](int64_t) {
    auto& bits = *reinterpret_cast<uint32_t*>(params.quantized.global_scale.data);
    bits = bits_of(default_global_scale<C.format>(bits));
  });
}

template <QuantizeConfig C>
FALCHION_DEVICE void quantize(const QuantizeParams& params) {
  using B = Block<C>;
  const QuantizedRows& q = params.quantized;
  for_each_cell(params.dense.count, q.blocks, [&](int64_t row, int64_t block) {
    const auto values = B::load(params.dense, row, block);
    const BlockScale scale = choose_scale<C.format>(B::peak_bits(values), params.rounding, q.global_scale_at(row));
    typename B::Codes codes{};
    FALCHION_UNROLL
    for (int i = 0; i < B::kBlock; i += 2) {
      const int bit = i * B::Element::kWidth;
      codes.word[bit / 32] |=
          ptx::saturate<typename B::Element>(values[i] * scale.multiplier, values[i + 1] * scale.multiplier)
          << bit % 32;
    }
    codes.template store<C.aligned>(q.data, q.data.row(row), block * B::kBlockBytes);
    q.scale_at(row, block) = scale.code;
  });
}

template <QuantizeConfig C>
FALCHION_DEVICE void dequantize(const QuantizeParams& params) {
  using B = Block<C>;
  const QuantizedRows& q = params.quantized;
  for_each_cell(params.dense.count, q.blocks, [&](int64_t row, int64_t block) {
    const auto codes = B::Codes::template load<C.aligned>(q.data, q.data.row(row), block * B::kBlockBytes);
    const auto scale = float(B::Scale::from_bits(q.scale_at(row, block)));
    const float global_scale = q.global_scale_at(row);
    const auto values = B::Values::from([&](int i) {
      constexpr int kWidth = B::Element::kWidth;
      const auto code = uint8_t(codes.word[i * kWidth / 32] >> i * kWidth % 32 & ((1 << kWidth) - 1));
      return float(B::Element::from_bits(code)) * scale * global_scale;
    });
    values.template store<C.aligned>(params.dense, params.dense.row(row), block * B::kBlock);
  });
}

}  // namespace falchion::detail::quantize
