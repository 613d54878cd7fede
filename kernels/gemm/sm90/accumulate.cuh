// The main loops in which the tensor cores accumulate over all of K. They cover the first `Width` rows on the right.
#pragma once

#include "gemm/decode/to_16bit.cuh"
#include "gemm/sm90/reader.cuh"
#include "ptx/fp8.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm {

/// Both operands come straight from shared memory.
template <int Width, GemmConfig C, class Accumulator>
FALCHION_DEVICE void accumulate_tiles(Reader<C>& reader, int k_blocks, Accumulator (&accumulators)[C.tile.width / 2]) {
  using Product = ptx::Wgmma<Width, TypeOf<C.left.element>, typename Reader<C>::Right>;
  int in_flight = -1;  // the stage that the last group of wgmmas reads
  ptx::pin(accumulators);
  FALCHION_ROLLED
  for (int i = 0; i < k_blocks * Reader<C>::kStagesPerKBlock; ++i) {
    const int stage = reader.ring.next_to_read();
    const auto left = reader.left_tile(stage);
    const auto right = reader.right(stage);
    ptx::wgmma_fence();
    FALCHION_UNROLL
    for (int slice = 0; slice < Reader<C>::kSlices; ++slice) {
      Product::start(accumulators, left.slice(slice), right.slice(slice), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (in_flight >= 0) reader.ring.release(in_flight);
    in_flight = stage;
  }
  ptx::wgmma_wait<0>();
  ptx::pin(accumulators);
  reader.ring.release(in_flight);
}

/// Starts the products of 64 columns, whose left operand is in registers.
template <int Width, class T, int Sums>
FALCHION_DEVICE void start_step(float (&accumulators)[Sums], Fragment (&left)[kStepSlices], auto right,
                                int first_slice) {
  FALCHION_UNROLL
  for (Fragment& fragment : left) ptx::pin(fragment);
  ptx::wgmma_fence();
  FALCHION_UNROLL
  for (int slice = 0; slice < kStepSlices; ++slice) {
    ptx::Wgmma<Width, T, T>::start(accumulators, left[slice], right.slice(first_slice + slice), true);
  }
  ptx::wgmma_commit();
}

/// Decodes one step of packed weights to 16 bits while the tensor cores work on the one before.
template <int Width, GemmConfig C, Format F, class T>
FALCHION_DEVICE void accumulate_decoded(Reader<C>& reader, const Decoder<F, T>& decode, int k_blocks,
                                        Accumulators<C>& accumulators) {
  constexpr int kStageSteps = C.stage_columns() / kStepColumns;
  Fragment fragments[2][kStepSlices];
  int in_flight = -1;
  ptx::pin(accumulators);
  ptx::wgmma_fence();
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    FALCHION_UNROLL
    for (int first = 0; first < 2; first += kStageSteps) {
      const int stage = reader.ring.next_to_read();
      const auto right = reader.right(stage);
      PackedStep<F> packed[kStageSteps];
      FALCHION_UNROLL
      for (int i = 0; i < kStageSteps; ++i) packed[i] = PackedStep<F>::load(reader.left(stage), i, reader.thread.lane);
      FALCHION_UNROLL
      for (int i = 0; i < kStageSteps; ++i) {
        FALCHION_UNROLL
        for (int slice = 0; slice < kStepSlices; ++slice) decode(packed[i], slice, fragments[first + i][slice]);
        start_step<Width, T>(accumulators, fragments[first + i], right, i * kStepSlices);
        ptx::wgmma_wait<1>();  // the step before is done: its fragments, and perhaps its stage, are free
        if (i == 0 && in_flight >= 0) reader.ring.release(in_flight);
      }
      in_flight = stage;
    }
  }
  ptx::wgmma_wait<0>();
  ptx::pin(accumulators);
  reader.ring.release(in_flight);
}

/// A tile of FP8, for 16-bit tokens.
template <GemmConfig C>
struct WideningSource {
  using Element = Reader<C>::Right;

  struct KBlock {
    uint16_t pair[Reader<C>::kSlices][4];
  };

  FALCHION_DEVICE static KBlock load(const Reader<C>& reader, int stage) {
    const uint8_t* const tile = reader.left(stage);
    const int mine = ptx::swizzled(reader.thread.left_row(0), reader.thread.lane % 4 * 2);
    KBlock k_block;
    FALCHION_UNROLL
    for (int i = 0; i < 4 * Reader<C>::kSlices; ++i) {
      const uint8_t* const slice = tile + (mine ^ i / 4 * 16);
      k_block.pair[i / 4][i % 4] = *reinterpret_cast<const uint16_t*>(slice + i % 2 * 8 * kLineBytes + i % 4 / 2 * 8);
    }
    return k_block;
  }

  FALCHION_DEVICE static void decode(const KBlock& k_block, int slice, Fragment& fragment) {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = ptx::widen_fp8<TypeOf<C.left.element>>(k_block.pair[slice][r]);
      if constexpr (kSame<Element, BFloat16>) {
        const float2 values = ptx::widen<Float16>(fragment[r]);
        fragment[r] = ptx::narrow<BFloat16>(values.x, values.y);
      }
    }
  }
};

/// Widens half a stage of FP8 weights while the tensor cores work on the half before.
template <int Width, GemmConfig C>
FALCHION_DEVICE void accumulate_widened(Reader<C>& reader, int k_blocks, Accumulators<C>& accumulators) {
  using Source = WideningSource<C>;
  Fragment fragments[2][kStepSlices];
  int in_flight = -1;
  ptx::pin(accumulators);
  ptx::wgmma_fence();
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    const int stage = reader.ring.next_to_read();
    const auto right = reader.right(stage);
    const auto codes = Source::load(reader, stage);
    FALCHION_UNROLL
    for (int half = 0; half < 2; ++half) {
      FALCHION_UNROLL
      for (int i = 0; i < kStepSlices; ++i) Source::decode(codes, half * kStepSlices + i, fragments[half][i]);
      start_step<Width, typename Source::Element>(accumulators, fragments[half], right, half * kStepSlices);
      ptx::wgmma_wait<1>();  // the half before is done: its fragments, and perhaps its stage, are free
      if (half == 0 && in_flight >= 0) reader.ring.release(in_flight);
    }
    in_flight = stage;
  }
  ptx::wgmma_wait<0>();
  ptx::pin(accumulators);
  reader.ring.release(in_flight);
}

/// For MX rows whose exponent range is too wide for 16 bits. TF32 holds MX values and 16-bit tokens as they are, and
/// mma.sync lays out its accumulators as wgmma does, so nothing around this loop changes. It is several times slower.
template <GemmConfig C>
FALCHION_DEVICE void accumulate_wide(Reader<C>& reader, int k_blocks, Accumulators<C>& accumulators) {
  constexpr Format kFormat = C.left.format;
  using Traits = FormatTraits<kFormat>;
  const int lane = reader.thread.lane;
  const auto step = [&](const PackedStep<kFormat>& packed, const uint8_t* tokens) {
    FALCHION_ROLLED
    for (int octet = 0; octet < kStepColumns / 8; ++octet) {
      float2 weights[2];
      ptx::with_constant<kStepColumns / 8>(octet, [&](int known) {
        FALCHION_UNROLL
        for (int row = 0; row < 2; ++row) {
          constexpr float kUndo = power_of_two(Float16::kBias - Traits::Element::kBias);
          const auto placed = place_elements<kFormat, Float16>(packed.codes, known / 2, known % 2 * 2 + row);
          const auto scale = float(Traits::Scale::from_bits(packed.scales.get(row, 8 * known / Traits::kBlock)));
          const float2 elements = ptx::widen<Float16>(placed);
          weights[row] = {elements.x * kUndo * scale, elements.y * kUndo * scale};
        }
      });
      // The instruction takes columns t and t + 4 from lane t. Both operands give it 2t and 2t + 1 instead.
      const uint8_t* const mine = tokens + ptx::swizzled(lane % 32 / 4, 16 * octet + 4 * (lane % 4));
      FALCHION_UNROLL
      for (int j = 0; j < C.tile.width / 8; ++j) {
        const auto pair = *reinterpret_cast<const volatile uint32_t*>(mine + 8 * j * kLineBytes);
        ptx::mma_tf32(&accumulators[4 * j], {weights[0].x, weights[1].x, weights[0].y, weights[1].y},
                      ptx::widen<typename Reader<C>::Right>(pair));
      }
    }
  };

  for (int i = 0; i < k_blocks * Reader<C>::kStagesPerKBlock; ++i) {
    const int stage = reader.ring.next_to_read();
    FALCHION_ROLLED
    for (int line = 0; line < C.stage_columns() / kStepColumns; ++line) {
      step(PackedStep<kFormat>::load(reader.left(stage), line, lane),
           reader.shared.right(stage) + line * C.tile.width * kLineBytes);
    }
    reader.ring.release(stage);
  }
}

}  // namespace falchion::detail::gemm
