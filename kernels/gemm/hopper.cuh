// out = x @ w.T + bias on Hopper, for 16-bit x and packed block-scaled w.
//
// One thread produces: it copies tokens and packed weights into a ring of shared-memory stages with TMA. Warpgroups
// consume: each decodes 64 weight rows in registers, multiplies them with wgmma, and stores its part of the tile.
#pragma once

#include "gemm/epilogue.cuh"

namespace falchion::detail::gemm {

template <GemmConfig C>
FALCHION_DEVICE void produce(const GemmParams& params, SharedMemory<C> shared) {
  constexpr int kUnitBytes = PackedLayout::unit_bytes(C.format);
  const Schedule<C> schedule(params);
  const auto policy = schedule.token_tiles() == 1 ? ptx::CachePolicy::read_once() : ptx::CachePolicy::normal();
  // A warpgroup past the last row repeats the last group, and its results are dropped.
  const auto group = [&](const Work& work, int warpgroup) -> int64_t {
    return lesser(work.first_group + warpgroup, (params.n - 1) / kGroupRows);
  };
  const auto weights = [&](const Work& work, int warpgroup, int step) {
    return params.weights + (group(work, warpgroup) * params.steps + work.first_step + step) * kUnitBytes;
  };

  // The previous kernel may be writing the weights, so until it ends they can come no closer than the L2.
  const Work first = schedule.first();
  ptx::prefetch_map(params.x);
  FALCHION_UNROLL
  for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
    ptx::prefetch_to_l2(params.summaries + group(first, warpgroup) * kGroupRows, kGroupRows * sizeof(RowSummary),
                        policy);
  }
  for (int step = 0; step < lesser(first.steps, params.prefetch_steps); step += 2) {
    FALCHION_UNROLL
    for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
      ptx::prefetch_to_l2(weights(first, warpgroup, step), 2 * kUnitBytes, policy);
    }
  }
  ptx::wait_for_previous_kernel();

  const int stage_bytes = C.weight_bytes() + C.tile.steps * params.box_tokens * GemmConfig::kTokenRowBytes;
  Ring<C> ring(shared);
  schedule.for_each([&](const Work& work) {
    for (int step = 0; step < work.steps; step += C.tile.steps) {
      const int stage = ring.next_to_fill(stage_bytes);
      FALCHION_UNROLL
      for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
        ptx::load_bytes(ptx::shared_address(shared.weights(stage, warpgroup)), weights(work, warpgroup, step),
                        C.group_bytes(), shared.full(stage), policy);
      }
      FALCHION_UNROLL
      for (int i = 0; i < C.tile.steps; ++i) {
        ptx::load_box(ptx::shared_address(shared.tokens(stage)) + i * (C.token_bytes() / C.tile.steps), params.x,
                      work.first_token, (work.first_step + step + i) * kStepColumns, shared.full(stage));
      }
    }
  });
  // From here on this kernel leaves device memory idle, and the next one's prefetch can use it.
  ptx::let_next_kernel_start();
}

template <GemmConfig C>
FALCHION_DEVICE void consume(const GemmParams& params, SharedMemory<C> shared, int warpgroup) {
  using WeightDecoder = Decoder<C.format, TypeOf<C.activation>>;
  struct alignas(4) SummaryPair {
    RowSummary row[2];
  };

  const int lane = int(threadIdx.x % kGroupLanes);
  Mainloop<C> mainloop(shared, warpgroup, lane);
  const Epilogue<C> epilogue(params, shared, warpgroup, lane);
  epilogue.begin();
  ptx::wait_for_previous_kernel();

  Schedule<C>(params).for_each([&](const Work& work) {
    const int row = epilogue.first_row(work);
    const auto summary = reinterpret_cast<const SummaryPair*>(params.summaries)[lesser(row, params.n - 1) / 2];
    const RowTerms terms[2] = {RowTerms::load(params, row), RowTerms::load(params, row + 1)};
    const WeightDecoder decoder(summary.row[0], summary.row[1]);

    Accumulators<C> sums;
    ptx::clear(sums);
    bool wide = false;
    if constexpr (FormatTraits<C.format>::kMx) {
      const int span = greater(summary.row[0].span, summary.row[1].span);
      wide = ptx::any_thread(1 + warpgroup, kGroupLanes, span > WeightDecoder::Scaling::kMaxSpan);
      if (wide) mainloop.run_wide(work.steps, sums);
    }
    if (!wide) mainloop.run(decoder, work.steps, sums);

    const auto affine = [&](int r) {
      return RowAffine(params, terms[r], summary.row[r], wide ? 1.0F : decoder.scaling[r].correction());
    };
    epilogue.store(work, {affine(0), affine(1)}, sums);
  });
  epilogue.end();
}

template <GemmConfig C>
FALCHION_DEVICE void hopper(const GemmParams& params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  const SharedMemory<C> shared{dynamic_shared, params.stages};
  const int warp = ptx::uniform(int(threadIdx.x / 32));

  if (threadIdx.x == 0) {
    Ring<C>::init(shared);
    Epilogue<C>::init(params, shared);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp >= C.tile.consumers() / 32) {
    if constexpr (C.tile.moves_registers()) ptx::give_registers_down_to<GemmTile::kProducerRegisters>();
    if (warp == C.tile.consumers() / 32 && ptx::elect_one()) produce<C>(params, shared);
  } else {
    if constexpr (C.tile.moves_registers()) ptx::take_registers_up_to<C.tile.consumer_registers()>();
    consume<C>(params, shared, warp / 4);
  }
}

}  // namespace falchion::detail::gemm
