// Sources of wgmma's left operand. Each has Codes, which are a thread's part of a stage, and a decode() that makes
// one slice's fragment of those. Those that decode packed weights to FP8 are in gemm/decode/.
#pragma once

#include "gemm/decode/integers.cuh"
#include "gemm/sm90/reader.cuh"
#include "ptx/fp8.cuh"
#include "ptx/tma.cuh"

namespace falchion::detail::gemm {

/// The tensor cores read the tile themselves.
template <GemmConfig C>
struct TileSource {
  using Element = TypeOf<C.left.element>;
  using Codes = Reader<C>::LeftTile;

  FALCHION_DEVICE static Codes load(const Reader<C>& reader, int stage) { return reader.left_tile(stage); }
};

/// Packed weights, for 16-bit tokens.
template <GemmConfig C>
struct DecodingSource {
  static constexpr bool kInteger = is_integer_format(C.left.format);
  static constexpr int kSteps = C.stage_columns() / kStepColumns;
  using Element = Reader<C>::Right;
  using Step = Either<kInteger, IntegerStep<C.left.unit()>, PackedStep<C.left.format>>;

  struct Codes {
    Step step[kSteps];

    /// From where the stage's k-block would begin, if it were all there.
    FALCHION_DEVICE static Codes load(const uint8_t* k_block, int lane, int first_step = 0) {
      Codes codes;
      FALCHION_UNROLL
      for (int i = 0; i < kSteps; ++i) codes.step[i] = Step::load(k_block, first_step + i, lane);
      return codes;
    }
  };

  Either<kInteger, IntegerDecoder<C.left.unit(), Element>, Decoder<C.left.format, Element>> decoder;

  FALCHION_DEVICE void decode(const Codes& codes, int slice, Fragment& fragment) const {
    decoder(codes.step[slice / kStepSlices], slice % kStepSlices, fragment);
  }
};

/// A tile of FP8, for 16-bit tokens.
template <GemmConfig C>
struct WideningSource {
  using Element = Reader<C>::Right;

  struct Codes {
    uint16_t pair[Reader<C>::kSlices][4];
  };

  FALCHION_DEVICE static Codes load(const Reader<C>& reader, int stage) {
    const uint8_t* const tile = reader.left(stage);
    const int mine = ptx::swizzled(reader.thread.left_row(0), reader.thread.lane % 4 * 2);
    Codes codes;
    FALCHION_UNROLL
    for (int i = 0; i < 4 * Reader<C>::kSlices; ++i) {
      const uint8_t* const slice = tile + (mine ^ i / 4 * 16);
      codes.pair[i / 4][i % 4] = *reinterpret_cast<const uint16_t*>(slice + i % 2 * 8 * kLineBytes + i % 4 / 2 * 8);
    }
    return codes;
  }

  FALCHION_DEVICE static void decode(const Codes& codes, int slice, Fragment& fragment) {
    FALCHION_UNROLL
    for (int r = 0; r < 4; ++r) {
      fragment[r] = ptx::widen_fp8<TypeOf<C.left.element>>(codes.pair[slice][r]);
      if constexpr (kSame<Element, BFloat16>) {
        const float2 values = ptx::widen<Float16>(fragment[r]);
        fragment[r] = ptx::narrow<BFloat16>(values.x, values.y);
      }
    }
  }
};

/// A thread's part of a stage, which holds a whole k-block or only its `step`.
template <class Source, GemmConfig C>
FALCHION_DEVICE Source::Codes load_codes(const Reader<C>& reader, int stage, int step = 0) {
  if constexpr (!C.packed()) {
    return Source::load(reader, stage);
  } else if constexpr (Reader<C>::kStagesPerKBlock == 1) {
    return Source::Codes::load(reader.left(stage), reader.thread.lane);
  } else {
    return Source::Codes::load(reader.left(stage) - step * C.left.second_step_offset(), reader.thread.lane, step);
  }
}

}  // namespace falchion::detail::gemm
