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
  using Span = Reader<C>::LeftTile;
  static constexpr bool kBlockwise = false;

  FALCHION_DEVICE static Span load(const Reader<C>& reader, int stage) { return reader.left_tile(stage); }
};

/// A tile of FP8, for 16-bit tokens.
template <GemmConfig C>
struct WideningSource {
  using Element = Reader<C>::Right;
  static constexpr bool kBlockwise = false;

  struct Span {
    uint16_t pair[Reader<C>::kSlices][4];
  };

  FALCHION_DEVICE static Span load(const Reader<C>& reader, int stage) {
    const uint8_t* const tile = reader.left(stage);
    const int mine = ptx::swizzled(reader.seat.left_row(0), reader.seat.lane % 4 * 2);
    Span span;
    FALCHION_UNROLL
    for (int i = 0; i < 4 * Reader<C>::kSlices; ++i) {
      const uint8_t* const slice = tile + (mine ^ i / 4 * 16);
      span.pair[i / 4][i % 4] = *reinterpret_cast<const uint16_t*>(slice + i % 2 * 8 * kLineBytes + i % 4 / 2 * 8);
    }
    return span;
  }

  FALCHION_DEVICE static void decode(const Span& span, int slice, Fragment& fragment) {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = ptx::widen_fp8<TypeOf<C.left.element>>(span.pair[slice][r]);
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

  FALCHION_DEVICE static Span load(const auto& reader, int stage) {
    const uint8_t* const units = reader.left(stage);
    return {PackedStep<F>::load(units, 0, reader.seat.lane), PackedStep<F>::load(units, 1, reader.seat.lane)};
  }

  FALCHION_DEVICE void decode(const Span& span, int slice, Fragment& fragment) const {
    decoder(span.step[slice / kStepSlices], slice % kStepSlices, fragment);
  }
};

/// What a thread takes from a stage before it multiplies: all but the scales that each right row has to itself.
template <GemmConfig C, class Source>
struct OpenStage {
  int index;
  Reader<C>::RightTile right;
  Source::Span left;
  float left_scales[2] = {1, 1};
  float right_scales[2] = {1, 1};  ///< of 128 rows each

  FALCHION_DEVICE explicit OpenStage(Reader<C>& reader)
      : index(reader.ring.next_to_read()), right(reader.right(index)), left(Source::load(reader, index)) {
    const Seat<C> seat = reader.seat;
    const float* const lefts = reader.shared.left_scales(index);
    FALCHION_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (C.left.scales == StageScales::kEach) left_scales[i] = lefts[seat.warpgroup * kGroupRows + seat.left_row(i)];
      if (C.left.scales == StageScales::kShared) left_scales[i] = lefts[seat.warpgroup];
      if (C.right.scales == StageScales::kShared) right_scales[i] = reader.shared.right_scales(index)[2 * i];
    }
  }
};

/// The scales of a thread's right rows in one part, where each has its own.
template <GemmConfig C, int Part>
class PartScales {
 public:
  FALCHION_DEVICE PartScales(const Reader<C>& reader, int stage, int first_row) {
    const auto* const fours = reinterpret_cast<const float4*>(reader.shared.right_scales(stage) + first_row);
    FALCHION_UNROLL
    for (int i = 0; i < ceil_div(Part, 16); ++i) {
      of_sixteen_[i] = C.right.scales == StageScales::kEach ? fours[4 * i + reader.seat.lane % 4] : float4{1, 1, 1, 1};
    }
  }

  /// sums += part * the left rows' scales * these.
  FALCHION_DEVICE void add(float* sums, const float (&part)[Part / 2], const float (&left)[2]) const {
    FALCHION_UNROLL
    for (int i = 0; i < Part / 2; ++i) {
      const float4 four = of_sixteen_[i / 8];
      const float right = i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
      sums[i] = fmaf(part[i], left[i / 2 % 2] * right, sums[i]);
    }
  }

 private:
  float4 of_sixteen_[ceil_div(Part, 16)];
};

/// Starts the products of `Slices` slices with the part of the right operand that begins at `row`. For the first part
/// each slice is decoded while the one before it is multiplied, and the other parts use the same fragments.
template <int Part, int Slices, GemmConfig C, class Source>
FALCHION_DEVICE void start_part(const Source& source, const OpenStage<C, Source>& stage, int first_slice, int row,
                                Fragment (&fragments)[Slices], float (&part)[Part / 2]) {
  using Product = ptx::Wgmma<Part, typename Source::Element, typename Reader<C>::Right>;
  ptx::pin(part);
  FALCHION_UNROLL
  for (int i = 0; i < Slices; ++i) {
    const auto right = stage.right.slice(first_slice + i, row);
    if constexpr (C.left_in_registers()) {
      if (row == 0) {
        source.decode(stage.left, first_slice + i, fragments[i]);
        ptx::pin(fragments[i]);
      }
      if (row == 0 || i == 0) ptx::wgmma_fence();
      Product::start(part, fragments[i], right, i > 0);
    } else {
      if (i == 0) ptx::wgmma_fence();
      Product::start(part, stage.left.slice(first_slice + i), right, i > 0);
    }
  }
  ptx::wgmma_commit();
}

/// Covers the first `Width` rows on the right.
///
/// Shared memory answers slowly while the tensor cores read it, so every load is made a step before its use.
template <int Width, GemmConfig C, class Source>
FALCHION_DEVICE void promote(Reader<C>& reader, const Source& source, int spans, Sums<C>& sums) {
  constexpr int kPart = Source::kBlockwise && Width > 64 ? 32 : C.part_width(Width);
  constexpr int kSlices = Reader<C>::kSlices;
  constexpr int kRun = Source::kBlockwise ? 1 : kSlices;
  // Opening the next stage under the last products takes it off the critical path, but keeps a stage longer.
  constexpr bool kOpensEarly = !C.left_in_registers() && Width >= 128;

  OpenStage<C, Source> stage(reader);
  float part[kPart / 2];
  FALCHION_ROLLED
  for (; spans > 0; --spans) {
    const int index = stage.index;
    FALCHION_UNROLL
    for (int slice = 0; slice < kSlices; slice += kRun) {
      Fragment fragments[kRun];
      FALCHION_UNROLL
      for (int row = 0; row < Width; row += kPart) {
        const PartScales<C, kPart> right_scales(reader, index, row);
        start_part<kPart>(source, stage, slice, row, fragments, part);
        float scales[2];
        FALCHION_UNROLL
        for (int h = 0; h < 2; ++h) {
          scales[h] = stage.left_scales[h] * stage.right_scales[row / 128];
          if constexpr (Source::kBlockwise) scales[h] = source.scale(stage.left, h, slice);
        }

        const bool last = slice + kRun == kSlices && row + kPart == Width;
        if (last && kOpensEarly && spans > 1) stage = OpenStage<C, Source>(reader);
        ptx::wgmma_wait<0>();
        ptx::pin(part);
        if (last) reader.ring.release(index);
        if (last && !kOpensEarly && spans > 1) stage = OpenStage<C, Source>(reader);
        right_scales.add(sums + row / 2, part, scales);
      }
    }
  }
}

}  // namespace falchion::detail::gemm
