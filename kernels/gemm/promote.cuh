// The main loop in which the tensor cores sum one span at most, and FP32 arithmetic scales and adds up those sums.
// FP8 needs it even without scales: its sums keep about 14 bits, and drop the rest.
//
// A warpgroup waits for its own products, so it is the others on the SM that keep the tensor cores busy meanwhile.
#pragma once

#include "gemm/fold.cuh"
#include "gemm/reader.cuh"
#include "ptx/tma.cuh"

namespace falchion::detail::gemm {

// Sources of the left operand. load() takes a thread's part of a stage, and decode() makes one slice's fragment of it.
// A source with kBlockwise has a scale() for each slice, which is then summed alone.

/// The tensor cores read the tile themselves.
template <GemmConfig C>
struct TileSource {
  using Element = TypeOf<C.left.element>;
  static constexpr bool kBlockwise = false;

  FALCHION_DEVICE static auto load(const uint8_t* tile, int /*lane*/) { return typename Reader<C>::LeftTile(tile); }
};

/// A tile of FP8, for 16-bit tokens.
template <GemmConfig C>
struct WideningSource {
  using Element = Reader<C>::Right;
  static constexpr bool kBlockwise = false;

  struct Pairs {
    uint16_t pair[Reader<C>::kSlices][4];
  };

  FALCHION_DEVICE static Pairs load(const uint8_t* tile, int lane) {
    const int mine = ptx::swizzled(Seat<C>{0, lane}.left_row(0), lane % 4 * 2);
    Pairs pairs;
    FALCHION_UNROLL
    for (int i = 0; i < 4 * Reader<C>::kSlices; ++i) {
      const uint8_t* const slice = tile + (mine ^ i / 4 * 16);
      pairs.pair[i / 4][i % 4] = *reinterpret_cast<const uint16_t*>(slice + i % 2 * 8 * kLineBytes + i % 4 / 2 * 8);
    }
    return pairs;
  }

  FALCHION_DEVICE static void decode(const Pairs& pairs, int slice, Fragment& fragment) {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = ptx::widen_fp8<TypeOf<C.left.element>>(pairs.pair[slice][r]);
      if constexpr (kSame<Element, BFloat16>) {
        const float2 values = ptx::widen<Float16>(fragment[r]);
        fragment[r] = ptx::narrow<BFloat16>(values.x, values.y);
      }
    }
  }
};

/// Packed weights, for 16-bit tokens.
template <Format F, class T>
struct DecodingSource {
  using Element = T;
  static constexpr bool kBlockwise = false;

  struct Span {
    PackedStep<F> step[2];
  };

  const Decoder<F, T>& decoder;

  FALCHION_DEVICE static Span load(const uint8_t* units, int lane) {
    return {PackedStep<F>::load(units, 0, lane), PackedStep<F>::load(units, 1, lane)};
  }

  FALCHION_DEVICE void decode(const Span& span, int slice, Fragment& fragment) const {
    decoder(span.step[slice / kStepSlices], slice % kStepSlices, fragment);
  }
};

/// sums += part * the left rows' scales * the right rows' scales, which begin at `scales`.
template <StageScales Right, int N>
FALCHION_DEVICE void add_scaled(float* sums, const float (&part)[N], const float (&left)[2], const float* scales) {
  FALCHION_UNROLL
  for (int first = 0; first < N; first += 8) {
    float4 right{1, 1, 1, 1};
    if constexpr (Right == StageScales::kEach)
      right = reinterpret_cast<const float4*>(scales)[first / 2 + threadIdx.x % 4];
    const float of_column[] = {right.x, right.y, right.z, right.w};
    FALCHION_UNROLL
    for (int i = 0; i < lesser(N, 8); ++i) {
      sums[first + i] = fmaf(part[first + i], left[i / 2 % 2] * of_column[i / 4 * 2 + i % 2], sums[first + i]);
    }
  }
}

/// Covers the first `Width` rows on the right.
template <int Width, GemmConfig C, class Source>
FALCHION_DEVICE void promote(Reader<C>& reader, const Source& source, int spans, Sums<C>& sums) {
  constexpr int kPart = lesser(Width, C.part_width());
  constexpr int kSlices = Reader<C>::kSlices;
  constexpr int kRun = Source::kBlockwise ? 1 : kSlices;
  using Product = ptx::Wgmma<kPart, typename Source::Element, typename Reader<C>::Right>;

  float part[kPart / 2];
  FALCHION_ROLLED
  for (int span = 0; span < spans; ++span) {
    const int stage = reader.ring.next_to_read();
    const auto left = source.load(reader.left(stage), reader.seat.lane);
    const auto right = reader.right(stage);
    const float* const left_scales = reader.shared.left_scales(stage);
    const float* const right_scales = reader.shared.right_scales(stage);
    Fragment fragments[kSlices];

    FALCHION_UNROLL
    for (int first = 0; first < kSlices; first += kRun) {
      FALCHION_UNROLL
      for (int row = 0; row < Width; row += kPart) {
        ptx::pin(part);
        FALCHION_UNROLL
        for (int slice = first; slice < first + kRun; ++slice) {
          if constexpr (C.left_in_registers()) {
            // Each slice is decoded while the one before it is multiplied, and is kept for the other part.
            if (row == 0) source.decode(left, slice, fragments[slice]);
            if (row == 0) ptx::pin(fragments[slice]);
            if (row == 0 || slice == first) ptx::wgmma_fence();
            Product::start(part, fragments[slice], right.slice(slice, row), slice > first);
          } else {
            if (slice == first) ptx::wgmma_fence();
            Product::start(part, left.slice(slice), right.slice(slice, row), slice > first);
          }
        }
        ptx::wgmma_commit();

        float scales[2];
        FALCHION_UNROLL
        for (int h = 0; h < 2; ++h) {
          const Seat<C> seat = reader.seat;
          scales[h] = C.left.scales == StageScales::kEach ? left_scales[seat.warpgroup * kGroupRows + seat.left_row(h)]
                      : C.left.scales == StageScales::kShared ? left_scales[seat.warpgroup]
                                                              : 1;
          if constexpr (Source::kBlockwise) scales[h] = source.scale(left, h, first);
          if constexpr (C.right.scales == StageScales::kShared) scales[h] *= right_scales[row / 64];
        }
        ptx::wgmma_wait<0>();
        ptx::pin(part);

        // A stage goes back as soon as its last scale has been read.
        const bool last = first + kRun == kSlices && row + kPart == Width;
        constexpr bool kReadsOn = C.right.scales == StageScales::kEach;
        if (last && !kReadsOn) reader.ring.release(stage);
        add_scaled<C.right.scales>(sums + row / 2, part, scales, right_scales + row);
        if (last && kReadsOn) {
          __syncwarp();
          reader.ring.release(stage);
        }
      }
    }
  }
}

}  // namespace falchion::detail::gemm
