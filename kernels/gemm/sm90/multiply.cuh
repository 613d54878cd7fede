// Takes a warpgroup through one tile, by the main loop that its operands call for.
#pragma once

#include "gemm/decode/round_to_fp8.cuh"
#include "gemm/sm90/long_sums.cuh"
#include "gemm/sm90/promote.cuh"
#include "gemm/sm90/schedule.cuh"

namespace falchion::detail::gemm {

/// What the accumulators of a thread's two left rows must be multiplied by.
struct Correction {
  float row[2] = {1, 1};
};

/// Calls run<width>(). A group's last tile is half empty on average, and leaves out products that it does not need.
template <GemmConfig C, int Steps = 1, class Run>
FALCHION_DEVICE void with_width(const Work<C>& work, Run run) {
  constexpr int kWidth = lesser(Steps * C.width_step(), C.tile.width);
  if constexpr (kWidth < C.tile.width) {
    if (ptx::uniform(work.end_token - work.tokens.row) > kWidth) return with_width<C, Steps + 1>(work, run);
  }
  run.template operator()<kWidth>();
}

template <GemmConfig C, class Source, class Sum>
FALCHION_DEVICE void run_loop(Reader<C>& reader, const Source& source, const Work<C>& work,
                              Sum (&sums)[C.tile.width / 2]) {
  with_width(work, [&]<int Width>() {
    if constexpr (C.carries()) {
      carry_seldom<Width>(reader, source, work.k_blocks, sums);
    } else if constexpr (C.long_sums) {
      promote_seldom<Width>(reader, source, work.k_blocks, sums);
    } else if constexpr (C.promotes()) {
      promote<Width>(reader, source, work.k_blocks, sums);
    } else if constexpr (C.rescales()) {
      accumulate_rescaled<Width>(reader, work.k_blocks, sums);
    } else {
      accumulate<Width>(reader, source, work.k_blocks, sums);
    }
  });
}

template <GemmConfig C>
FALCHION_DEVICE Correction multiply_packed(const GemmParams& params, Reader<C>& reader, const Work<C>& work,
                                           Accumulators<C>& accumulators) {
  constexpr Format kFormat = C.left.format;
  const int rows = params.left.rows;
  const int in_tile = reader.thread.warpgroup * kGroupRows + reader.thread.left_row(0);
  const int row = lesser(work.weights.row + in_tile, rows - 1) & ~1;
  const uint8_t* const summaries = params.packed + work.weights.matrix * params.packed_stride + params.summaries_offset;
  const uint32_t summary_bits =
      C.summary_bytes() > 0
          ? reinterpret_cast<const uint32_t*>(reader.shared.summaries(reader.ring.peek()))[in_tile / 2]
          : reinterpret_cast<const uint32_t*>(summaries)[row / 2];
  const auto summary = SummaryPair::of_bits(summary_bits);
  const auto any_row_exceeds = [&](int exponent_range) {
    return reader.thread.any(greater(summary.row[0].exponent_range, summary.row[1].exponent_range) > exponent_range);
  };
  const auto corrected = [&](float first, float second) {
    // Taken apart only now, so that a loop which needs no summary does not wait for one.
    const auto late = SummaryPair::of_bits(ptx::kept(summary_bits));
    return Correction{late.unless_nan(0, first), late.unless_nan(1, second)};
  };

  if constexpr (C.in_fp8()) {
    const auto source = fp8_source<C.left>(summary, summaries, rows, row);
    if constexpr (decodes_to_fp8(kFormat)) {
      if (any_row_exceeds(source.max_exponent_range(params.may_round))) {
        promote_blocks(reader, summary, work.k_blocks, accumulators);
        return corrected(1, 1);
      }
    }
    run_loop(reader, source, work, accumulators);
    return corrected(source.correction(0), source.correction(1));
  } else {
    using Weights = decltype(DecodingSource<C>::decoder);
    const DecodingSource<C> source{[&] {
      if constexpr (is_integer_format(kFormat))
        return Weights{BlockScales<C.left.unit()>::of_whole_rows(summaries, rows, row)};
      if constexpr (!is_integer_format(kFormat)) return Weights(summary);
    }()};
    if constexpr (FormatTraits<kFormat>::kMx) {
      static_assert(!C.promotes(), "tokens with stage scales are FP8, and multiply MX weights as such");
      if (any_row_exceeds(Weights::Scaling::kMaxExponentRange)) {
        accumulate_wide(reader, work.k_blocks, accumulators);
        return corrected(1, 1);
      }
    }
    run_loop(reader, source, work, accumulators);
    return corrected(source.decoder.correction(0), source.decoder.correction(1));
  }
}

/// Integer sums are returned as the bits of `accumulators`.
template <GemmConfig C>
FALCHION_DEVICE Correction multiply(const GemmParams& params, Reader<C>& reader, const Work<C>& work,
                                    Accumulators<C>& accumulators) {
  ptx::clear(accumulators);
  if constexpr (C.packed()) {
    return multiply_packed(params, reader, work, accumulators);
  } else if constexpr (is_integer(C.right.element)) {
    uint32_t integers[C.tile.width / 2];
    ptx::clear(integers);
    run_loop(reader, TileSource<C>{}, work, integers);
    FALCHION_UNROLL
    for (int i = 0; i < C.tile.width / 2; ++i) accumulators[i] = float_of(integers[i]);
  } else {
    run_loop(reader, Either<C.widens(), WideningSource<C>, TileSource<C>>{}, work, accumulators);
  }
  return {};
}

}  // namespace falchion::detail::gemm
