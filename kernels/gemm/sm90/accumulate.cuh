// The main loops in which the tensor cores keep the sums. They cover the first `Width` rows on the right, and add to
// the sums that they are given unless told to start from zero.
#pragma once

#include "gemm/sm90/sources.cuh"
#include "ptx/math.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm {

/// Both operands come straight from shared memory.
template <int Width, GemmConfig C, class Sum, int Sums>
FALCHION_DEVICE void accumulate(Reader<C>& reader, TileSource<C> /*source*/, int k_blocks, Sum (&sums)[Sums],
                                bool from_zero = false) {
  using Product = ptx::Wgmma<Width, TypeOf<C.left.element>, typename Reader<C>::Right>;
  int in_flight = -1;  // the stage that the last group of wgmmas reads
  ptx::pin(sums);
  FALCHION_ROLLED
  for (int i = 0; i < k_blocks * Reader<C>::kStagesPerKBlock; ++i) {
    const int stage = reader.ring.next_to_read();
    const auto left = reader.left_tile(stage);
    const auto right = reader.right(stage);
    ptx::wgmma_fence();
    FALCHION_UNROLL
    for (int slice = 0; slice < Reader<C>::kSlices; ++slice) {
      Product::start(sums, left.slice(slice), right.slice(slice), !from_zero || slice > 0 || in_flight >= 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (in_flight >= 0) reader.ring.release(in_flight);
    in_flight = stage;
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  reader.ring.release(in_flight);
}

/// Starts a group of wgmmas whose left operands are in registers.
template <int Width, class Left, class Right, int Slices>
FALCHION_DEVICE void start_group(float* sums, Fragment (&left)[Slices], auto right, int first_slice, bool adds = true) {
  FALCHION_UNROLL
  for (int i = 0; i < Slices; ++i) ptx::pin(left[i]);
  ptx::wgmma_fence();
  FALCHION_UNROLL
  for (int i = 0; i < Slices; ++i) {
    ptx::Wgmma<Width, Left, Right>::start(sums, left[i], right.slice(first_slice + i), adds || i > 0);
  }
  ptx::wgmma_commit();
}

/// Decodes half a k-block into registers while the tensor cores work on the half before. Smaller groups of wgmmas,
/// opening the next stage earlier, and making the warpgroups take turns each measured 1 to 10% slower.
template <int Width, GemmConfig C, class Source, int Sums>
  requires(C.left_in_registers())
FALCHION_DEVICE void accumulate(Reader<C>& reader, const Source& source, int k_blocks, float (&sums)[Sums]) {
  constexpr int kGroups = 2 / Reader<C>::kStagesPerKBlock;  // in a stage
  constexpr int kSlices = Reader<C>::kSlices / kGroups;
  Fragment fragments[2][kSlices];
  int in_flight = -1;
  ptx::pin(sums);
  ptx::wgmma_fence();
  FALCHION_ROLLED
  for (; k_blocks > 0; --k_blocks) {
    FALCHION_UNROLL
    for (int step = 0; step < Reader<C>::kStagesPerKBlock; ++step) {
      const int stage = reader.ring.next_to_read();
      const auto right = reader.right(stage);
      const auto codes = load_codes<Source>(reader, stage, step);
      FALCHION_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        auto& left = fragments[(step * kGroups + group) % 2];
        FALCHION_UNROLL
        for (int i = 0; i < kSlices; ++i) source.decode(codes, group * kSlices + i, left[i]);
        start_group<Width, typename Source::Element, typename Reader<C>::Right>(sums, left, right, group * kSlices);
        ptx::wgmma_wait<1>();  // the group before is done: its fragments, and perhaps its stage, are free
        if (group == 0 && in_flight >= 0) reader.ring.release(in_flight);
      }
      in_flight = stage;
    }
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  reader.ring.release(in_flight);
}

/// An FP32 scale as a power of two, which BF16 weights take with no rounding, times a rest that is near 1.
struct SplitScale {
  uint32_t power;  ///< in both halves. A scale that is zero or not finite is here whole
  float rest;

  FALCHION_DEVICE explicit SplitScale(float scale) {
    // Beyond these the weights would leave BF16's range. The rest then takes more of the scale.
    const int exponent = lesser(greater(int(magnitude_bits(scale) >> 23) - 127, -117), 111);
    const bool ordinary = scale != 0 && fabsf(scale) < float_of(0x7F800000);
    power = ordinary ? both_halves((127 + exponent) << BFloat16::kMantissaBits) : ptx::narrow<BFloat16>(scale, scale);
    rest = ordinary ? scale * float_of((127 - exponent) << 23) : 1;
  }
};

/// FP8 weights whose FP32 scales change with each k-block, by BF16 tokens. The sums are kept in units of the current
/// scale's rest, and converted in place when it changes. Promoting would need a second set, and so a narrower tile.
template <int Width, GemmConfig C>
FALCHION_DEVICE void accumulate_rescaled(Reader<C>& reader, int k_blocks, Accumulators<C>& accumulators) {
  using Source = WideningSource<C>;
  Fragment fragments[2][kStepSlices];
  float units[2] = {1, 1};
  int in_flight = -1;
  const auto convert = [&](const float (&factors)[2]) {
    ptx::wgmma_wait<0>();
    ptx::pin(accumulators);
    if (in_flight >= 0) reader.ring.release(in_flight);
    FALCHION_UNROLL
    for (int i = 0; i < Width / 2; ++i) accumulators[i] *= factors[i / 2 % 2];
    ptx::pin(accumulators);
  };

  FALCHION_ROLLED
  for (; k_blocks > 0; --k_blocks) {
    const int stage = reader.ring.next_to_read();
    const auto codes = Source::load(reader, stage);
    const SplitScale scales[] = {SplitScale(reader.left_scale(stage, 0)), SplitScale(reader.left_scale(stage, 1))};
    const float factors[] = {ptx::divide(units[0], scales[0].rest), ptx::divide(units[1], scales[1].rest)};
    FALCHION_UNROLL
    for (int half = 0; half < 2; ++half) {
      units[half] = scales[half].rest;
      FALCHION_UNROLL
      for (int i = 0; i < kStepSlices; ++i) {
        Fragment& fragment = fragments[half][i];
        Source::decode(codes, half * kStepSlices + i, fragment);
        FALCHION_UNROLL
        for (int r = 0; r < 4; ++r) fragment[r] = ptx::multiply<BFloat16>(fragment[r], scales[r % 2].power);
        ptx::pin(fragment);
      }
      if (half == 0) convert(factors);
      start_group<Width, BFloat16, BFloat16>(accumulators, fragments[half], reader.right(stage), half * kStepSlices);
    }
    ptx::wgmma_wait<1>();
    in_flight = stage;
  }
  convert(units);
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
