// Decodes packed weights to a plain FP8 matrix with a scale for each row, ahead of a product with many tokens.
//
// Those tokens can then be wgmma's left operand, where a thread needs two of their scales for each k-block and not 64.
#pragma once

#include "common/params/gemm.hpp"
#include "gemm/decode/round_to_fp8.cuh"
#include "ptx/barrier.cuh"

namespace falchion::detail::gemm {

/// Word i of lane t of each quad changes places with word t of lane i.
FALCHION_DEVICE void transpose_in_quads(Words4& words) {
  FALCHION_UNROLL
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
    FALCHION_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      uint32_t& low = words.word[i];
      uint32_t& high = words.word[i + distance];
      const uint32_t got = __shfl_xor_sync(ptx::kWholeWarp, upper ? low : high, distance);
      low = upper ? got : low;
      high = upper ? high : got;
    }
  }
}

/// One CTA calls this, to find whether every row fits FP8.
template <class Source>
FALCHION_DEVICE void judge_rows(const Fp8PrepassParams& params) {
  struct alignas(16) Eight {
    RowSummary row[8];
  };
  const auto* const summaries = reinterpret_cast<const Eight*>(params.packed + params.layout.summary_offset(0));
  int widest = 0;
  for (int64_t i = threadIdx.x; i < ceil_div(params.layout.rows, 8); i += kGroupLanes) {
    const Eight eight = summaries[i];
    FALCHION_UNROLL
    for (const RowSummary summary : eight.row) widest = greater(widest, summary.exponent_range);
  }
  const bool any_too_wide = ptx::any_thread(1, kGroupLanes, widest > Source::max_exponent_range(true));
  if (threadIdx.x == 0) *params.all_fit = any_too_wide ? 0 : 1;
}

/// A CTA is one warpgroup, and takes a few k-blocks of one group of rows.
template <GemmSide W>
FALCHION_DEVICE void fp8_prepass(const Fp8PrepassParams& params) {
  using Source = decltype(fp8_source<W, Exponents::kClamped>({}, nullptr, 0, 0));
  const PackedLayout layout{W.format, params.layout.rows, params.layout.columns, W.scale, W.has_zero_points};
  const int lane = int(threadIdx.x);
  const auto k_blocks = uint32_t(layout.steps() / 2);
  const uint32_t across = ceil_div(k_blocks, Fp8PrepassParams::kKBlocks);
  const uint32_t group = blockIdx.x / across;
  const uint32_t first_k_block = blockIdx.x % across * Fp8PrepassParams::kKBlocks;
  const int64_t first_row = int64_t{group} * kGroupRows + lane / 4 * 2;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  typename Source::Codes packed[Fp8PrepassParams::kKBlocks];
  FALCHION_UNROLL
  for (int i = 0; i < Fp8PrepassParams::kKBlocks; ++i) {
    packed[i] = Source::Codes::load(
        params.packed + layout.unit_offset(group, 2 * int64_t{lesser(first_k_block + i, k_blocks - 1)}), lane);
  }
  const uint8_t* const summaries = params.packed + layout.summary_offset(0);
  const auto summary = reinterpret_cast<const SummaryPair*>(summaries)[first_row / 2];
  const Source source = fp8_source<W, Exponents::kClamped>(summary, summaries, int(layout.rows), int(first_row));

  FALCHION_UNROLL
  for (int step = 0; step < 2 * Fp8PrepassParams::kKBlocks; ++step) {
    ptx::Fragment blocks[2];
    FALCHION_UNROLL
    for (int i = 0; i < 2; ++i) source.decode(packed[step / 2], step % 2 * 2 + i, blocks[i]);
    const int64_t column = (2 * int64_t{first_k_block} + step) * kStepColumns + lane % 4 * int{sizeof(Words4)};
    FALCHION_UNROLL
    for (int h = 0; h < 2; ++h) {
      Words4 codes{{blocks[0][h], blocks[0][2 + h], blocks[1][h], blocks[1][2 + h]}};
      transpose_in_quads(codes);
      if (first_row + h >= layout.rows || column >= layout.columns) continue;
      *reinterpret_cast<Words4*>(params.codes + (first_row + h) * params.pitch + column) = codes;
    }
  }
  FALCHION_UNROLL
  for (int h = 0; h < 2; ++h) {
    if (first_k_block == 0 && lane % 4 == 0 && first_row + h < layout.rows) {
      const auto* const global = params.global_scale.data + (first_row + h) * params.global_scale.stride;
      const float scale =
          source.correction(h) * (params.global_scale.data ? *reinterpret_cast<const float*>(global) : 1);
      params.scales[first_row + h] = summary.unless_nan(h, scale);
    }
  }
  if constexpr (decodes_to_fp8(W.format)) {
    if (blockIdx.x == 0) judge_rows<Source>(params);
  }
}

}  // namespace falchion::detail::gemm
