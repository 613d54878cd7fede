// Moves the MX blocks of each 128 columns onto one exponent, as FP8 codes that the tensor cores can sum unscaled.
#pragma once

#include "common/params/copy.hpp"
#include "ptx/fp8.cuh"
#include "quantize/quantize.cuh"

namespace falchion::detail::quantize {

/// Half of an MX block, as FP8.
template <Format F>
class HalfBlock {
  using Traits = FormatTraits<F>;
  static constexpr bool kNibbles = Traits::kPerByte == 2;
  static constexpr bool kInfinities = Traits::Element::kHasInfinity;
  using Fp8 = Either<kInfinities, Float8E5M2, Float8E4M3FN>;
  static constexpr int kNan = 255;
  /// Both how far E2M1 bits fall when read as E4M3, and how far 6 can rise in E4M3.
  static constexpr int kFp4Gap = kNibbles ? 6 : 0;

 public:
  static constexpr int kLength = 16;
  using Codes = Chunk<uint8_t, kLength>;

  FALCHION_DEVICE HalfBlock(const Chunk<uint8_t, kLength / Traits::kPerByte>& stored, int scale) : scale_(scale) {
    if constexpr (kNibbles) {
      FALCHION_UNROLL
      for (int i = 0; i < Codes::kWords; ++i) {
        const uint32_t word = stored.word[i / 2];
        const uint32_t even = (word << 4 & 0x80808080) | (word << 2 & 0x1C1C1C1C);
        const uint32_t odd = (word & 0x80808080) | (word >> 2 & 0x1C1C1C1C);
        codes_.word[i] = __byte_perm(even, odd, i % 2 == 0 ? 0x5140 : 0x7362);
      }
    } else {
      codes_ = stored;
    }
  }

  /// The lowest E8M0 scale that these codes can share. Narrowing would make Inf finite, so it asks for NaN.
  [[nodiscard]] FALCHION_DEVICE int lowest_scale() const {
    uint32_t any = 0;
    uint32_t special = 0;
    FALCHION_UNROLL
    for (const uint32_t word : codes_.word) {
      any |= word & 0x7F7F7F7F;
      if constexpr (kInfinities) special |= ((word & 0x7F7F7F7F) + 0x04040404) & 0x80808080;
    }
    if (scale_ == kNan || special != 0) return kNan;
    return any == 0 ? 0 : greater(scale_ - kFp4Gap, 0);
  }

  /// The same values under `shared`. FP16 is exact down to well below FP8's last place, so there is one rounding.
  [[nodiscard]] FALCHION_DEVICE Codes under(int shared) const {
    // Only zeros can lie above the ceiling, and all that lies below the floor becomes zero.
    const int shift = greater(lesser(scale_ - shared, kFp4Gap), -40) + kFp4Gap;
    const auto pair_of = [](int exponent) {
      return ptx::narrow<Float16>(power_of_two(exponent), power_of_two(exponent));
    };
    const int first = kInfinities ? shift / 2 : shift;  // E5M2's range needs two multiplications in FP16
    const auto moved = [&](uint32_t codes) {
      uint32_t pair = ptx::multiply<Float16>(ptx::widen_fp8<Fp8>(uint16_t(codes)), pair_of(first));
      if constexpr (kInfinities) pair = ptx::multiply<Float16>(pair, pair_of(shift - first));
      return ptx::narrow_fp8<Fp8>(pair);
    };
    Codes result;
    FALCHION_UNROLL
    for (int i = 0; i < Codes::kWords; ++i) {
      result.word[i] = __byte_perm(moved(codes_.word[i]), moved(codes_.word[i] >> 16), 0x5410);
    }
    return result;
  }

 private:
  Codes codes_;
  int scale_;
};

/// A chunk is half a block, and a strip has a multiple of eight lanes.
template <Format F, Walk W>
FALCHION_DEVICE void align_blocks(const AlignParams& params) {
  constexpr int kLanes = AlignParams::kColumns / HalfBlock<F>::kLength;
  constexpr Walk kOut = W.with(lesser(W.access, RowAccess::kRagged));
  const Place place = place_in_strip<W>(params.codes, blockIdx.x);
  const Cursor<uint8_t, kOut> out(params.codes, place);
  const QuantizedCursor<F, W> from(params.from, place);
  float* const scales = params.scales + place.row * ceil_div(params.codes.width, AlignParams::kColumns) +
                        place.column / AlignParams::kColumns;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const auto request = from.codes.request();
  int stored[W.chunks];
  FALCHION_UNROLL
  for (int i = 0; i < W.chunks; ++i) stored[i] = from.codes.has(i) ? *from.scale(i) : 0;
  FALCHION_UNROLL
  for (int i = 0; i < W.chunks; ++i) {
    const HalfBlock<F> half(request.take(i), stored[i]);
    const int shared = int(bits_of(across_lanes<kLanes>(float_of(half.lowest_scale()), Peak())));
    out.store(i, half.under(shared));
    if (threadIdx.x % kLanes == 0 && out.has(i)) {
      scales[i * (W.stride / AlignParams::kColumns)] = value_of<Float8E8M0FNU>(shared);
    }
  }
}

}  // namespace falchion::detail::quantize
