// Takes a warpgroup through one tile, by the main loop that its operands call for.
#pragma once

#include "gemm/sm90/accumulate.cuh"
#include "gemm/sm90/promote.cuh"
#include "gemm/sm90/schedule.cuh"

namespace falchion::detail::gemm {

/// What the accumulators of a thread's two left rows must be multiplied by.
struct Correction {
  float row[2] = {1, 1};
};

/// Calls run<width>(). A group's last tile is half empty on average, and leaves out products that it does not need.
/// Each width is a loop of its own, and the widest tile has the registers for only two. Long sums of packed weights
/// have them for only one, and are bound by decoding anyway.
template <GemmConfig C, int Steps = 1, class Run>
FALCHION_DEVICE void with_width(const Work<C>& work, Run run) {
  constexpr bool kOneLoop = !C.grouped || C.tile.width < 128 || (C.long_sums && C.packed());
  constexpr int kWidth = kOneLoop ? C.tile.width : Steps * (C.tile.width == 256 ? 128 : 64);
  if constexpr (kWidth < C.tile.width) {
    if (ptx::uniform(work.end_token - work.tokens.row) > kWidth) return with_width<C, Steps + 1>(work, run);
  }
  run.template operator()<kWidth>();
}

template <GemmConfig C, class Source>
FALCHION_DEVICE void multiply_promoting(Reader<C>& reader, const Source& source, const Work<C>& work,
                                        Accumulators<C>& accumulators) {
  with_width(work, [&]<int Width>() {
    if constexpr (C.long_sums) promote_seldom<Width>(reader, source, work.k_blocks, accumulators);
    if constexpr (!C.long_sums) promote<Width>(reader, source, work.k_blocks, accumulators);
  });
}

template <GemmConfig C>
FALCHION_DEVICE Correction multiply_packed(const GemmParams& params, Reader<C>& reader, const Work<C>& work,
                                           SummaryPair summary, Accumulators<C>& accumulators) {
  constexpr Format kFormat = C.left.format;
  const int exponent_range = greater(summary.row[0].exponent_range, summary.row[1].exponent_range);
  if constexpr (C.in_fp8()) {
    const ToFp8Source<kFormat> source(summary);
    if (reader.thread.any(exponent_range > source.max_exponent_range(params.may_round))) {
      promote_blocks(reader, summary, work.k_blocks, accumulators);
      return {};
    }
    multiply_promoting(reader, source, work, accumulators);
    return {source.correction(0), source.correction(1)};
  } else {
    using T = Reader<C>::Right;
    const Decoder<kFormat, T> decoder(summary);
    if constexpr (FormatTraits<kFormat>::kMx) {
      static_assert(!C.promotes(), "tokens with stage scales are FP8, and multiply MX weights as such");
      if (reader.thread.any(exponent_range > Decoder<kFormat, T>::Scaling::kMaxExponentRange)) {
        accumulate_wide(reader, work.k_blocks, accumulators);
        return {};
      }
    }
    with_width(work, [&]<int Width>() {
      if constexpr (C.promotes())
        promote<Width>(reader, DecodingSource<kFormat, T>{decoder}, work.k_blocks, accumulators);
      if constexpr (!C.promotes()) accumulate_decoded<Width>(reader, decoder, work.k_blocks, accumulators);
    });
    return {decoder.scaling[0].correction(), decoder.scaling[1].correction()};
  }
}

/// Integer sums are returned as the bits of `accumulators`.
template <GemmConfig C>
FALCHION_DEVICE Correction multiply(const GemmParams& params, Reader<C>& reader, const Work<C>& work,
                                    Accumulators<C>& accumulators) {
  ptx::clear(accumulators);
  if constexpr (C.packed()) {
    const int row = work.weights.row + reader.thread.warpgroup * kGroupRows + reader.thread.left_row(0);
    const uint8_t* const matrix = params.packed + work.weights.matrix * params.packed_stride;
    const auto summary =
        reinterpret_cast<const SummaryPair*>(matrix + params.summaries_offset)[lesser(row, params.left.rows - 1) / 2];
    const Correction correction = multiply_packed(params, reader, work, summary, accumulators);
    return {summary.unless_nan(0, correction.row[0]), summary.unless_nan(1, correction.row[1])};
  } else if constexpr (C.promotes()) {
    using Source = Either<C.left_in_registers(), WideningSource<C>, TileSource<C>>;
    multiply_promoting(reader, Source{}, work, accumulators);
  } else if constexpr (C.widens()) {
    with_width(work, [&]<int Width>() { accumulate_widened<Width>(reader, work.k_blocks, accumulators); });
  } else if constexpr (is_integer(C.right.element)) {
    uint32_t integers[C.tile.width / 2];
    ptx::clear(integers);
    accumulate_tiles<C.tile.width>(reader, work.k_blocks, integers);
    FALCHION_UNROLL
    for (int i = 0; i < C.tile.width / 2; ++i) accumulators[i] = float_of(integers[i]);
  } else {
    with_width(work, [&]<int Width>() { accumulate_tiles<Width>(reader, work.k_blocks, accumulators); });
  }
  return {};
}

}  // namespace falchion::detail::gemm
