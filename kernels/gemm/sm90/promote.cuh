// The main loop in which the tensor cores sum one k-block at most, and FP32 arithmetic scales and adds up those sums.
// FP8 needs it even without scales: its sums keep about 14 bits, and drop the rest.
//
// A warpgroup waits for its own products, so it is the others on the SM that keep the tensor cores busy meanwhile.
#pragma once

#include "gemm/decode/to_fp8.cuh"
#include "gemm/sm90/accumulate.cuh"

namespace falchion::detail::gemm {

/// What a thread takes from a stage before it multiplies: all but the scales that each right row has to itself.
template <GemmConfig C, class Source>
struct OpenStage {
  int index;
  Reader<C>::RightTile right;
  Source::Codes left;
  float left_scales[2] = {1, 1};
  float right_scales[2] = {1, 1};  ///< of 128 rows each

  FALCHION_DEVICE explicit OpenStage(Reader<C>& reader)
      : index(reader.ring.next_to_read()), right(reader.right(index)), left(load_codes<Source>(reader, index)) {
    FALCHION_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (C.left.scales != StageScales::kNone) left_scales[i] = reader.left_scale(index, i);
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
      of_sixteen_[i] =
          C.right.scales == StageScales::kEach ? fours[4 * i + reader.thread.lane % 4] : float4{1, 1, 1, 1};
    }
  }

  /// accumulators += part * the left rows' scales * these.
  FALCHION_DEVICE void add(float* accumulators, const float (&part)[Part / 2], const float (&left)[2]) const {
    FALCHION_UNROLL
    for (int i = 0; i < Part / 2; ++i) {
      const float4 four = of_sixteen_[i / 8];
      const float right = i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
      accumulators[i] = fmaf(part[i], left[i / 2 % 2] * right, accumulators[i]);
    }
  }

 private:
  float4 of_sixteen_[ceil_div(Part, 16)];
};

/// Starts a stage's products with the part of the right operand that begins at `row`. For the first part each slice is
/// decoded while the one before it is multiplied, and the other parts use the same fragments.
template <int Part, GemmConfig C, class Source>
FALCHION_DEVICE void start_part(const Source& source, const OpenStage<C, Source>& stage, int row,
                                Fragment (&fragments)[Reader<C>::kSlices], float (&part)[Part / 2]) {
  using Product = ptx::Wgmma<Part, typename Source::Element, typename Reader<C>::Right>;
  ptx::pin(part);
  FALCHION_UNROLL
  for (int i = 0; i < Reader<C>::kSlices; ++i) {
    const auto right = stage.right.slice(i, row);
    if constexpr (C.left_in_registers()) {
      if (row == 0) {
        source.decode(stage.left, i, fragments[i]);
        ptx::pin(fragments[i]);
      }
      if (row == 0 || i == 0) ptx::wgmma_fence();
      Product::start(part, fragments[i], right, i > 0);
    } else {
      if (i == 0) ptx::wgmma_fence();
      Product::start(part, stage.left.slice(i), right, i > 0);
    }
  }
  ptx::wgmma_commit();
}

/// Covers the first `Width` rows on the right.
///
/// Shared memory answers slowly while the tensor cores read it, so every load is made a step before its use.
template <int Width, GemmConfig C, class Source>
FALCHION_DEVICE void promote(Reader<C>& reader, const Source& source, int k_blocks, Accumulators<C>& accumulators) {
  constexpr int kPart = C.part_width(Width);
  // Opening the next stage under the last products takes it off the critical path, but keeps a stage longer.
  constexpr bool kOpensEarly = !C.left_in_registers() && Width >= 128;

  OpenStage<C, Source> stage(reader);
  float part[kPart / 2];
  FALCHION_ROLLED
  for (; k_blocks > 0; --k_blocks) {
    const int index = stage.index;
    Fragment fragments[Reader<C>::kSlices];
    FALCHION_UNROLL
    for (int row = 0; row < Width; row += kPart) {
      const PartScales<C, kPart> right_scales(reader, index, row);
      start_part<kPart>(source, stage, row, fragments, part);
      const float scales[] = {stage.left_scales[0] * stage.right_scales[row / 128],
                              stage.left_scales[1] * stage.right_scales[row / 128]};

      const bool last = row + kPart == Width;
      if (last && kOpensEarly && k_blocks > 1) stage = OpenStage<C, Source>(reader);
      ptx::wgmma_wait<0>();
      ptx::pin(part);
      if (last) reader.ring.release(index);
      if (last && !kOpensEarly && k_blocks > 1) stage = OpenStage<C, Source>(reader);
      right_scales.add(accumulators + row / 2, part, scales);
    }
  }
}

/// For MX rows whose exponent range is too wide for FP8: each block is summed alone, and promoted under its scale.
template <GemmConfig C>
FALCHION_DEVICE void promote_blocks(Reader<C>& reader, SummaryPair summary, int k_blocks,
                                    Accumulators<C>& accumulators) {
  using Source = ToFp8Source<C.left.format, Exponents::kBlockwise>;
  constexpr int kPart = C.tile.width <= 64 ? C.tile.width : C.tile.width % 32 == 0 ? 32 : 16;
  const Source source(summary);
  float part[kPart / 2];
  FALCHION_ROLLED
  for (; k_blocks > 0; --k_blocks) {
    const OpenStage<C, Source> stage(reader);
    FALCHION_ROLLED
    for (int slice = 0; slice < Reader<C>::kSlices; ++slice) {
      Fragment fragment;
      float scales[2];
      ptx::with_constant<Reader<C>::kSlices>(slice, [&](int known) {
        source.decode(stage.left, known, fragment);
        scales[0] = source.scale(stage.left, 0, known);
        scales[1] = source.scale(stage.left, 1, known);
      });
      ptx::pin(fragment);
      FALCHION_UNROLL
      for (int row = 0; row < C.tile.width; row += kPart) {
        const PartScales<C, kPart> right_scales(reader, stage.index, row);
        ptx::pin(part);
        ptx::wgmma_fence();
        ptx::Wgmma<kPart, typename Source::Element, typename Reader<C>::Right>::start(
            part, fragment, stage.right.slice(slice, row), false);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(part);
        right_scales.add(accumulators + row / 2, part, scales);
      }
    }
    reader.ring.release(stage.index);
  }
}

}  // namespace falchion::detail::gemm
