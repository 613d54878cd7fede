// From chunks of values in registers to codes and scales in memory.
#pragma once

#include "common/formats/block_scale.hpp"
#include "team.cuh"

namespace falchion::detail::quantize {

/// Float4E2M1FN::saturate() in the low three bits, without the sign.
///
/// As a function of the magnitude, the code is the lowest of four straight lines. On top of 2^23 each is rounded to an
/// integer, ties to even, by the one instruction that computes it. NaN is above them all.
FALCHION_DEVICE uint32_t e2m1_magnitude(float value) {
  constexpr float kAnchor = 0x1p23F;
  const auto line = [&](float slope, float start) { return bits_of(fmaf(fabsf(value), slope, kAnchor + start)); };
  return lesser(lesser(line(2, 0), line(1, 2)), lesser(line(0.5F, 4), bits_of(kAnchor + 7)));
}

template <Format F, class T, int N>
FALCHION_DEVICE auto codes_of(const Chunk<T, N>& values, BlockScale<F> scale) {
  using Element = FormatTraits<F>::Element;
  using Codes = Chunk<uint8_t, N / FormatTraits<F>::kPerByte>;
  constexpr int kPerWord = N / Codes::kWords;
  Codes codes;
  FALCHION_UNROLL
  for (int w = 0; w < Codes::kWords; ++w) {
    const auto scaled = [&](int i) { return scale(values[w * kPerWord + i]); };
    if constexpr (Element::kWidth == 8) {
      codes.word[w] = __byte_perm(ptx::saturate<Element>(scaled(0), scaled(1)),
                                  ptx::saturate<Element>(scaled(2), scaled(3)), 0x5410);
    } else {
      // Magnitudes are gathered by the multiplier and signs by the shifter, which work side by side.
      uint32_t magnitudes = 0;
      uint32_t anchors = 0;
      uint32_t signs = 0;
      FALCHION_UNROLL
      for (int i = kPerWord - 1; i >= 0; --i) {
        magnitudes = magnitudes * 16 + e2m1_magnitude(scaled(i));
        anchors = anchors * 16 + bits_of(0x1p23F);
        signs = __funnelshift_l(bits_of(scaled(i)), signs, 4);
      }
      codes.word[w] = (magnitudes - anchors) | (signs & 0x88888888);
    }
  }
  return codes;
}

/// A thread's share of a quantized row: the codes under its walk, and the scales of the blocks that they lie in.
template <Format F, Walk W>
class QuantizedCursor {
  using Traits = FormatTraits<F>;

 public:
  FALCHION_DEVICE QuantizedCursor(const QuantizedRows& q, Place place)
      : codes(q.data, {place.row, place.column / Traits::kPerByte, place.left / Traits::kPerByte}),
        q_(q),
        scales_(q.scales<F>(place.row)),
        column_(place.column),
        global_scale_(info_of(F).has_global_scale && place.left > 0 ? q.global_scale_at(place.row) : 1) {}

  [[nodiscard]] FALCHION_DEVICE QuantizedCursor at(int64_t columns) const {
    QuantizedCursor moved = *this;
    moved.codes = codes.at(columns / Traits::kPerByte);
    moved.column_ += columns;
    return moved;
  }

  [[nodiscard]] FALCHION_DEVICE float global_scale() const { return global_scale_; }

  /// Where the scale of chunk i lies.
  [[nodiscard]] FALCHION_DEVICE uint8_t* scale(int i) const {
    if constexpr (Traits::kBlock == FormatInfo::kWhole) {
      return scales_;
    } else {
      return scales_ + q_.scale_offset(int64_t(uint64_t(column_ + i * W.stride) / Traits::kBlock));
    }
  }

  FALCHION_DEVICE void store_scale(int i, BlockScale<F> chosen) const {
    *reinterpret_cast<Traits::Scale*>(scale(i)) = chosen.stored;
  }

  /// Quantizes under a scale that covers all the chunks.
  template <class T>
  FALCHION_DEVICE void store(const Chunk<T, W.length> (&values)[W.chunks], BlockScale<F> chosen) const {
    FALCHION_UNROLL
    for (int i = 0; i < W.chunks; ++i) codes.store(i, codes_of(values[i], chosen));
  }

  /// Quantizes blocks that lie within the walk's lanes. Where those are few, a block also covers several chunks.
  template <class T>
  FALCHION_DEVICE void store(const Chunk<T, W.length> (&values)[W.chunks], Rounding rounding) const {
    constexpr int kLanes = lesser(Traits::kBlock / W.length, W.lanes);
    constexpr int kChunks = ceil_div(Traits::kBlock, W.stride);
    FALCHION_UNROLL
    for (int first = 0; first < W.chunks; first += kChunks) {
      const int end = lesser(first + kChunks, W.chunks);
      float peak = 0;
      FALCHION_UNROLL
      for (int i = first; i < end; ++i) peak = Peak()(peak, float_of(values[i].peak_bits()));
      const auto chosen = choose_scale<F>(bits_of(across_lanes<kLanes>(peak, Peak())), rounding, global_scale_);
      if (threadIdx.x % kLanes == 0 && codes.has(first)) store_scale(first, chosen);
      FALCHION_UNROLL
      for (int i = first; i < end; ++i) codes.store(i, codes_of(values[i], chosen));
    }
  }

  Cursor<uint8_t, W.in_bytes(Traits::kPerByte)> codes;

 private:
  const QuantizedRows& q_;
  uint8_t* scales_;
  int64_t column_;
  float global_scale_;
};

template <class Values, int Chunks>
FALCHION_DEVICE float peak_of(const Values (&values)[Chunks], float peak = 0) {
  FALCHION_UNROLL
  for (int i = 0; i < Chunks; ++i) peak = Peak()(peak, float_of(values[i].peak_bits()));
  return peak;
}

/// Quantizes a team's row of T, in a format whose scales are local to it. fill(column, values) supplies each part.
template <Format F, class T, Spread S, class Fill>
FALCHION_DEVICE void store_row(Team<S>& team, const QuantizedRows& q, Rounding rounding, Place place, Fill fill) {
  const QuantizedCursor<F, S.walk()> out(q, place);
  const int64_t width = q.data.width * FormatTraits<F>::kPerByte;
  Chunk<T, S.length> values[S.chunks];
  if constexpr (FormatTraits<F>::kBlock != FormatInfo::kWhole) {
    team.sweep(width, [&](int64_t column) {
      fill(column, values);
      out.at(column).store(values, rounding);
    });
  } else {
    float peak = 0;
    team.sweep(width, [&](int64_t column) {
      fill(column, values);
      peak = peak_of(values, peak);
    });
    const auto chosen = choose_scale<F>(bits_of(team.agree(peak, Peak())), rounding, 1);
    if (place.column == 0 && place.row < q.data.count) out.store_scale(0, chosen);
    team.sweep(width, [&](int64_t column) {
      if constexpr (S.streaming) fill(column, values);
      out.at(column).store(values, chosen);
    });
  }
}

}  // namespace falchion::detail::quantize
