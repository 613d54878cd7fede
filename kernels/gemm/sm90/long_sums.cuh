// The main loops for FP8 with no scales along K. The tensor cores sum a *run* of several k-blocks, within which a
// warpgroup does not wait for its products, and FP32 arithmetic adds up the runs.
//
// Ending the warpgroups' runs at different k-blocks, opening the next stage earlier, and smaller groups of wgmmas each
// measured no faster.
#pragma once

#include "gemm/sm90/accumulate.cuh"

namespace falchion::detail::gemm {

/// Calls between() wherever one run has ended and another follows. If `Restarts`, each run's sums start from zero.
template <int Width, bool Restarts, GemmConfig C, int Sums, class Between>
FALCHION_DEVICE void accumulate_in_runs(Reader<C>& reader, TileSource<C> source, int k_blocks, float (&sums)[Sums],
                                        Between between) {
  FALCHION_ROLLED
  for (;; k_blocks -= kLongSumKBlocks) {
    accumulate<Width>(reader, source, lesser(k_blocks, kLongSumKBlocks), sums, Restarts);
    if (k_blocks <= kLongSumKBlocks) return;
    between();
  }
}

/// For packed weights. A run's first fragments are decoded while the run before it ends.
template <int Width, bool Restarts, GemmConfig C, class Source, int Sums, class Between>
  requires(C.packed())
FALCHION_DEVICE void accumulate_in_runs(Reader<C>& reader, const Source& source, int k_blocks, float (&sums)[Sums],
                                        Between between) {
  constexpr int kSlices = Reader<C>::kSlices / 2;  // in a group of wgmmas
  Fragment fragments[2][kSlices];
  int in_flight = -1;
  const auto k_block = [&](bool begins_run) {
    const int stage = reader.ring.next_to_read();
    const auto codes = load_codes<Source>(reader, stage);
    FALCHION_UNROLL
    for (int group = 0; group < 2; ++group) {
      auto& left = fragments[group];
      FALCHION_UNROLL
      for (int i = 0; i < kSlices; ++i) {
        source.decode(codes, group * kSlices + i, left[i]);
        ptx::pin(left[i]);
      }
      const bool first = begins_run && group == 0;
      if (first) {
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        if (in_flight >= 0) {
          reader.ring.release(in_flight);
          between();
        }
        ptx::pin(sums);
      }
      start_group<Width, typename Source::Element, typename Reader<C>::Right>(sums, left, reader.right(stage),
                                                                              group * kSlices, !(Restarts && first));
      if (first) continue;
      ptx::wgmma_wait<1>();
      if (group == 0) reader.ring.release(in_flight);
    }
    in_flight = stage;
  };

  FALCHION_ROLLED
  for (; k_blocks > 0; k_blocks -= kLongSumKBlocks) {
    k_block(true);
    FALCHION_ROLLED
    for (int rest = lesser(k_blocks, kLongSumKBlocks) - 1; rest > 0; --rest) k_block(false);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  reader.ring.release(in_flight);
}

/// Each run is summed from zero, in a second set of registers.
template <int Width, GemmConfig C, class Source>
FALCHION_DEVICE void promote_seldom(Reader<C>& reader, const Source& source, int k_blocks,
                                    Accumulators<C>& accumulators) {
  float run[Width / 2];
  ptx::clear(run);  // the first product overwrites it, but left unset it makes NVRTC 12 wait for each wgmma
  const auto add_run = [&] {
    FALCHION_UNROLL
    for (int i = 0; i < Width / 2; ++i) accumulators[i] += run[i];
  };
  accumulate_in_runs<Width, true>(reader, source, k_blocks, run, add_run);
  add_run();
}

/// For a tile that leaves no room for two FP32 numbers a sum. The leading bits of each sum are carried out into a BF16
/// number, and the remainder stays with the tensor cores. Nothing is rounded away, and the remainder is too small to
/// cost the next products their low bits.
template <int Width, GemmConfig C, class Source>
FALCHION_DEVICE void carry_seldom(Reader<C>& reader, const Source& source, int k_blocks,
                                  Accumulators<C>& accumulators) {
  uint32_t carried[Width / 4];
  ptx::clear(carried);
  // The second value is read with the first as more of its mantissa. That saves a mask, and what is read is what
  // counts.
  const auto add_carried = [&](int i, float sign) {
    accumulators[2 * i] += sign * float_of(carried[i] << 16);
    accumulators[2 * i + 1] += sign * float_of(carried[i]);
  };
  accumulate_in_runs<Width, false>(reader, source, k_blocks, accumulators, [&] {
    FALCHION_UNROLL
    for (int i = 0; i < Width / 4; ++i) {
      add_carried(i, 1);
      carried[i] = ptx::narrow<BFloat16>(accumulators[2 * i], accumulators[2 * i + 1]);
      add_carried(i, -1);
    }
  });
  ptx::pin(carried);
  FALCHION_UNROLL
  for (int i = 0; i < Width / 4; ++i) add_carried(i, 1);
  ptx::pin(accumulators);
}

}  // namespace falchion::detail::gemm
