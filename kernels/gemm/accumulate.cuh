// The consumers' main loop: a warpgroup multiplies 64 weight rows by the tile's tokens.
//
// Weights are wgmma's A operand, since only that one may come from registers, and tokens are its N dimension, which
// goes down to 8. Accumulator 4j + 2r + c of lane l belongs to the lane's row r and to token 8j + 2(l%4) + c.
#pragma once

#include "gemm/decode.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm {

template <GemmConfig C>
using Accumulators = float[C.tile.tokens / 2];

template <GemmConfig C>
class Mainloop {
  using T = TypeOf<C.activation>;
  using Step = PackedStep<C.format>;
  static constexpr int kStageSteps = C.tile.steps;
  static constexpr int kUnitBytes = PackedLayout::unit_bytes(C.format);
  static constexpr int kTokenStepBytes = C.token_bytes() / kStageSteps;
  static constexpr int kSliceBytes = GemmConfig::kTokenRowBytes / kStepSlices;

 public:
  FALCHION_DEVICE Mainloop(SharedMemory<C> shared, int warpgroup, int lane)
      : shared_(shared), ring_(shared), warpgroup_(warpgroup), lane_(lane) {}

  /// Decodes one step while the tensor cores work on the one before.
  FALCHION_DEVICE void run(const Decoder<C.format, T>& decode, int steps, Accumulators<C>& sums) {
    Fragment fragments[2][kStepSlices];
    int in_flight = -1;  // the stage that the last group of wgmmas reads
    ptx::pin(sums);
    ptx::wgmma_fence();
    for (int step = 0; step < steps; step += 2) {
      FALCHION_UNROLL
      for (int first = 0; first < 2; first += kStageSteps) {
        const int stage = ring_.next_to_read();
        const auto tokens = ptx::TileDescriptor::at(ptx::shared_address(shared_.tokens(stage)));
        Step packed[kStageSteps];
        FALCHION_UNROLL
        for (int i = 0; i < kStageSteps; ++i) packed[i] = load(stage, i);
        FALCHION_UNROLL
        for (int i = 0; i < kStageSteps; ++i) {
          start_step(decode, packed[i], fragments[first + i], tokens.plus(i * kTokenStepBytes), sums);
          ptx::wgmma_wait<1>();  // the step before is done: its fragments, and perhaps its stage, are free
          if (i == 0 && in_flight >= 0) ring_.release(in_flight);
        }
        in_flight = stage;
      }
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    ring_.release(in_flight);
  }

  /// For MX rows whose scales span more than T can. TF32 holds every MX value and every 16-bit token as it is, and
  /// mma.sync lays out its accumulators as wgmma does, so nothing around this loop changes. It is several times slower.
  FALCHION_DEVICE void run_wide(int steps, Accumulators<C>& sums) {
    for (int step = 0; step < steps; step += kStageSteps) {
      const int stage = ring_.next_to_read();
      FALCHION_ROLLED
      for (int i = 0; i < kStageSteps; ++i) {
        wide_step(load(stage, i), shared_.tokens(stage) + i * kTokenStepBytes, sums);
      }
      __syncwarp();
      ring_.release(stage);
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE Step load(int stage, int step) const {
    return Step::load(shared_.weights(stage, warpgroup_) + step * kUnitBytes, lane_);
  }

  FALCHION_DEVICE static void start_step(const Decoder<C.format, T>& decode, const Step& packed,
                                         Fragment (&fragments)[kStepSlices], ptx::TileDescriptor tokens,
                                         Accumulators<C>& sums) {
    FALCHION_UNROLL
    for (int slice = 0; slice < kStepSlices; ++slice) decode(packed, slice, fragments[slice]);
    FALCHION_UNROLL
    for (Fragment& fragment : fragments) ptx::pin(fragment);
    ptx::wgmma_fence();
    FALCHION_UNROLL
    for (int slice = 0; slice < kStepSlices; ++slice) {
      ptx::wgmma<T>(sums, fragments[slice], tokens.plus(slice * kSliceBytes));
    }
    ptx::wgmma_commit();
  }

  FALCHION_DEVICE void wide_step(const Step& packed, const uint8_t* tokens, Accumulators<C>& sums) const {
    using Traits = FormatTraits<C.format>;
    FALCHION_UNROLL
    for (int octet = 0; octet < kStepColumns / 8; ++octet) {
      float2 weights[2];
      FALCHION_UNROLL
      for (int row = 0; row < 2; ++row) {
        constexpr float kUndo = power_of_two(BFloat16::kBias - Traits::Element::kBias);
        const auto placed = place_elements<C.format, BFloat16>(packed.codes, octet / 2, octet % 2 * 2 + row);
        const auto scale = float(Traits::Scale::from_bits(packed.scales.get(row, 8 * octet / Traits::kBlock)));
        const float2 elements = ptx::widen<BFloat16>(placed);
        weights[row] = {elements.x * kUndo * scale, elements.y * kUndo * scale};
      }
      // The instruction takes columns t and t + 4 from lane t. Both operands give it 2t and 2t + 1 instead.
      const uint8_t* const mine = tokens + ptx::swizzled(lane_ % 32 / 4, 16 * octet + 4 * (lane_ % 4));
      FALCHION_UNROLL
      for (int j = 0; j < C.tile.tokens / 8; ++j) {
        const auto pair = *reinterpret_cast<const volatile uint32_t*>(mine + 8 * j * GemmConfig::kTokenRowBytes);
        ptx::mma_tf32(&sums[4 * j], {weights[0].x, weights[1].x, weights[0].y, weights[1].y}, ptx::widen<T>(pair));
      }
    }
  }

  SharedMemory<C> shared_;
  Ring<C> ring_;
  int warpgroup_;
  int lane_;
};

}  // namespace falchion::detail::gemm
