// Every matrix product on Hopper: dense, block-scaled, batched and grouped.
//
// The kernel is warp-specialized. One producer warp copies both operands and their scales into a ring of shared-memory
// stages. Each consumer warpgroup multiplies 64 rows of the left operand by the tile's right operand with wgmma, and
// stores its part of the result while the producer is already loading the next tile.
#pragma once

#include "gemm/sm90/produce.cuh"
#include "gemm/sm90/scale_bias.cuh"
#include "gemm/sm90/store.cuh"
#include "gemm/sm90/stream_k.cuh"

namespace falchion::detail::gemm {

/// A function that returns what `make` does. If `Now` that is made at once, and otherwise when it is asked for.
template <bool Now, class Make>
FALCHION_DEVICE auto now_or_later(Make make) {
  if constexpr (Now) {
    return [made = make()] { return made; };
  } else {
    return make;
  }
}

/// Making the warpgroups take turns to store, so that one of them always multiplies, measured no faster.
template <class Storer, GemmConfig C, class StoreParams>
FALCHION_DEVICE void consume(const GemmParams& params, const StoreParams& store_params, Reader<C> reader) {
  if constexpr (C.store == GemmStore::kReduce) SplitKReduction<C>::begin();
  Schedule<C>(params).for_each([&](const Work<C>& work) {
    const auto storer = now_or_later<C.prepares_store()>(
        [&] { return Storer(store_params, reader.shared, reader.thread.anew(), work); });
    ptx::wait_for_previous_kernel();
    ScaleBias<C> scale_bias(params, work, reader.thread);
    const bool sends_partials = C.stream_k && work.first_k_block + work.k_blocks < params.k_blocks;
    if (sends_partials) StreamKFixup<C>(params, reader.thread).prepare();
    Accumulators<C> accumulators;
    const Correction correction = multiply(params, reader, work, accumulators);
    if constexpr (C.stream_k) {
      const StreamKFixup<C> fixup(params, reader.thread.anew());
      if (sends_partials) return fixup.send(accumulators);
      fixup.receive(work, accumulators);
    }
    if constexpr (!is_integer(C.right.element)) scale_bias.apply(correction, accumulators);
    storer()(accumulators);
  });
  Store<C>::end();
}

template <GemmConfig C, class Storer, class StoreParams>
FALCHION_DEVICE void run_roles(const GemmParams& params, const StoreParams& store_params) {
  static constexpr GemmRegisters kRegisters = C.registers();
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  const SharedMemory<C> shared{dynamic_shared, params.stages};
  const int warp = ptx::uniform(int(threadIdx.x / 32));
  constexpr int kConsumerWarps = C.tile.consumers() / 32;

  if (warp == kConsumerWarps) Producer<C>(params, shared).prefetch();
  if (warp < kConsumerWarps && ptx::elect_one()) {
    Ring<C>::init(params, shared, warp);
    if constexpr (C.store == GemmStore::kReduce) {
      if (warp == kConsumerWarps - 1) SplitKReduction<C>::init(params, shared);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  if (multicast_size<C>(params) > 1) ptx::sync_cluster();
  if constexpr (C.store == GemmStore::kReduce) SplitKReduction<C>::announce();

  if (warp >= kConsumerWarps) {
    if constexpr (kRegisters.moved()) ptx::give_registers_down_to<kRegisters.producer>();
    if (warp == kConsumerWarps) Producer<C>(params, shared).run();
    if constexpr (C.store == GemmStore::kReduce) SplitKReduction<C>::stand_by();
  } else {
    if constexpr (kRegisters.moved()) ptx::take_registers_up_to<kRegisters.consumer>();
    consume<Storer>(params, store_params, Reader<C>{shared, Ring<C>(params, shared), ConsumerThread<C>::of(warp)});
  }
}

template <GemmConfig C>
FALCHION_DEVICE void hopper(const GemmParams& params) {
  run_roles<C, Store<C>>(params, params);
}

}  // namespace falchion::detail::gemm
