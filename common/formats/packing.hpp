// Moves bytes between the ecosystem's layout and the packed one, in independent pieces: a thread each on the GPU,
// a loop on the CPU. Every byte pattern survives the round trip.
#pragma once

#include "common/formats/packed_layout.hpp"
#include "common/formats/rows.hpp"

namespace falchion::detail {

/// A stack of matrices in both layouts.
struct PackParams {
  QuantizedRows plain;
  uint8_t* packed;
  PackedLayout layout;  ///< of one matrix
  int64_t matrices;
  Rows column_order;  ///< int32, a row for each matrix, if the layout has an order

  /// Of the padded matrices.
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t row_pairs() const { return matrices * layout.groups() * kGroupRows / 2; }
  /// An integer row of no columns may still have a scale, which its step 0 unpacks.
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t steps_to_unpack() const {
    return greater(layout.steps(), plain.blocks > 0);
  }
};

/// Formats with FP32 scales have no layout of their own: packing them is a copy between two tensors of one shape.
struct QuantizedCopy {
  QuantizedRows from;
  QuantizedRows to;        ///< with FP32 scales
  int64_t codes_to_clear;  ///< bytes from the start of its codes, which cover their padding

  /// How many rows share a scale, and how many such bands there are in all.
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t band_rows() const {
    const int rows = info_of(to.format).block_rows;
    return rows == FormatInfo::kWhole ? to.matrix_rows : rows;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t bands() const {
    return to.data.count == 0 ? 0 : to.data.count / to.matrix_rows * ceil_div(to.matrix_rows, band_rows());
  }

  template <Format F>
  FALCHION_HOST_DEVICE void copy_scale(int64_t band, int64_t block) const {
    const int64_t per_matrix = ceil_div(to.matrix_rows, band_rows());
    const int64_t row = band / per_matrix * to.matrix_rows + band % per_matrix * band_rows();
    *reinterpret_cast<float*>(to.scales<F>(row) + to.scale_offset(block)) =
        scale_value<F>(from.scales<F>(row) + from.scale_offset(block), from.scale.dtype);
  }
};

/// On the GPU a CTA packs the rows of one warp of the GEMM, and its warps take the steps in turn.
inline constexpr int kPackPairs = 8;
inline constexpr int kPackThreads = 512;

/// The range of a row's scales, gathered over its blocks in any order.
struct ScaleRange {
  /// A `bottom` from which every exponent range is RowSummary::kInfinite.
  static constexpr int kBottomless = -RowSummary::kInfinite;

  int top = 0;
  int bottom = 255;

  [[nodiscard]] FALCHION_HOST_DEVICE RowSummary summary() const {
    const int exponent_range = top == RowSummary::kNan ? 0 : greater(top - bottom, 0);
    return {uint8_t(top), uint8_t(lesser(exponent_range, RowSummary::kInfinite))};
  }
};

/// Byte i of the result is the one that nibble i of `selector` names, among the eight of `low` and `high`.
FALCHION_HOST_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t all = low | uint64_t{high} << 32;
  uint32_t picked = 0;
  FALCHION_UNROLL
  for (int i = 0; i < 4; ++i) picked |= uint32_t(all >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return picked;
#endif
}

template <class T>
FALCHION_HOST_DEVICE T read_at(const uint8_t* address) {
  return *reinterpret_cast<const T*>(address);
}

/// Two rows that share four lanes, and their plain codes. A `quarter` is one of those lanes.
///
/// Until a word of 4-bit codes is scattered, its byte p is place p's. In either width its low half is the first row's.
template <Format F>
class PairOfRows {
  using Codes = LaneCodes<F>;
  static constexpr bool kNibbles = FormatTraits<F>::kPerByte == 2;
  static constexpr int kStepBytes = kStepColumns / FormatTraits<F>::kPerByte;
  static constexpr int kRegisterBytes = 2 / FormatTraits<F>::kPerByte;

 public:
  FALCHION_HOST_DEVICE PairOfRows(const PackParams& params, int64_t pair) : plain(params.plain) {
    const PackedLayout& layout = params.layout;
    const int64_t padded_rows = layout.groups() * kGroupRows;
    matrix = params.matrices == 1 ? 0 : 2 * pair / padded_rows;
    first_row = int(2 * pair - matrix * padded_rows);
    rows = int(lesser(layout.rows - first_row, 2));
    packed = params.packed + matrix * layout.bytes();
    units = packed + layout.unit_offset(first_row / kGroupRows, 0);
    summaries = reinterpret_cast<RowSummary*>(packed + layout.summary_offset(first_row));

    bool aligned = rows == 2 && plain.data.column_stride == 1;
    FALCHION_UNROLL
    for (int i = 0; i < 2; ++i) {
      data_[i] = i < rows ? plain.data.row(plain_row(i)) : nullptr;
      scales[i] = i < rows ? plain.scales<F>(plain_row(i)) : nullptr;
      aligned = aligned && reinterpret_cast<uint64_t>(data_[i]) % sizeof(Words4) == 0;
    }
    vector_steps = aligned ? int(layout.columns / kStepColumns) : 0;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE int64_t plain_row(int i) const {
    return matrix * plain.matrix_rows + first_row + i;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE int lane(int quarter) const { return first_row % kGroupRows * 2 + quarter; }

  /// For a step below `vector_steps`. The four lanes load the same vectors, which is one request to the cache, and each
  /// picks its own bytes.
  [[nodiscard]] FALCHION_HOST_DEVICE Codes read_vectors(int step, int quarter) const {
    constexpr int kVectors = kStepBytes / sizeof(Words4);
    Words4 vectors[2][kVectors];
    FALCHION_UNROLL
    for (int row = 0; row < 2; ++row) {
      FALCHION_UNROLL
      for (int i = 0; i < kVectors; ++i) vectors[row][i] = read_at<Words4>(data_[row] + step * kStepBytes + 16 * i);
    }
    // In both widths a word has two bytes from one vector of the first row, then the same two of the second row.
    Codes codes{};
    FALCHION_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int half = i / kVectors;
      const auto from = [&](int row) {
        const uint32_t (&words)[4] = vectors[row][i % kVectors].word;
        return kNibbles ? pick_bytes(words[half], words[2 + half], 0x40 + 0x11 * quarter)
                        : pick_bytes(words[2 * half], words[2 * half + 1], 0x10 + 0x22 * quarter);
      };
      codes.word(i) = pick_bytes(from(0), from(1), 0x5410);
    }
    return codes;
  }

  /// For any step. Each byte of `padding` is what a word has there where it has no code.
  [[nodiscard]] FALCHION_HOST_DEVICE Codes read_bytes(int step, int quarter, uint32_t padding) const {
    Codes codes{};
    for_each_byte(step, quarter, [&](int word, int shift, uint8_t byte) {
      codes.word(word) |= uint32_t{uint8_t(byte ^ padding >> shift)} << shift;
    });
    FALCHION_UNROLL
    for (int i = 0; i < 4 * Codes::kPlanes; ++i) codes.word(i) ^= padding;
    return codes;
  }

  FALCHION_HOST_DEVICE void write_bytes(int step, int quarter, const Codes& codes) const {
    for_each_byte(step, quarter,
                  [&](int word, int shift, uint8_t& byte) { byte = uint8_t(codes.word(word) >> shift); });
  }

  const QuantizedRows& plain;
  int64_t matrix;
  int first_row;
  int rows;            ///< that are not padding; may be negative
  int vector_steps;    ///< the first steps, whose plain codes are all there and aligned
  uint8_t* scales[2];  ///< plain
  uint8_t* packed;     ///< the matrix
  uint8_t* units;
  RowSummary* summaries;

 private:
  /// Visits the lane's plain bytes that are not padding, with the word and the bit at which the lane holds each.
  template <class Visit>
  FALCHION_HOST_DEVICE void for_each_byte(int step, int quarter, Visit visit) const {
    FALCHION_UNROLL
    for (int i = 0; i < 4 * kStepSlices; ++i) {
      const int slice = i / 4;
      const int r = i % 4;
      FALCHION_UNROLL
      for (int byte = 0; byte < kRegisterBytes; ++byte) {
        const int column = step * kStepBytes + (8 * slice + 4 * (r / 2) + quarter) * kRegisterBytes + byte;
        if (r % 2 >= rows || column >= plain.data.width) continue;
        visit(Codes::word_of(slice, r), 8 * (Codes::place_of(slice, r) * kRegisterBytes + byte),
              data_[r % 2][column * plain.data.column_stride]);
      }
    }
  }

  uint8_t* data_[2];
};

/// Packs and unpacks a PairOfRows of a format with scales of one byte.
template <Format F>
class RowPair {
  using Traits = FormatTraits<F>;
  using Codes = LaneCodes<F>;
  using Scales = LaneScales<F>;
  static constexpr bool kNibbles = Traits::kPerByte == 2;
  static constexpr int kBlocks = Scales::kPerRow;

 public:
  FALCHION_HOST_DEVICE RowPair(const PackParams& params, int64_t pair) : pair_(params, pair) {
    const uint64_t addresses =
        reinterpret_cast<uint64_t>(pair_.scales[0]) | reinterpret_cast<uint64_t>(pair_.scales[1]);
    if (pair_.plain.scale.column_stride != 1 || addresses % kBlocks != 0) pair_.vector_steps = 0;
  }

  /// Also widens each row's range by what the lane holds of it.
  FALCHION_HOST_DEVICE void pack(int step, int quarter, ScaleRange (&ranges)[2]) const {
    Codes codes;
    uint32_t scales[2] = {};
    if (step < pair_.vector_steps) {
      codes = pair_.read_vectors(step, quarter);
      FALCHION_UNROLL
      for (int row = 0; row < 2; ++row) {
        scales[row] = read_at<Unsigned<kBlocks>>(pair_.scales[row] + pair_.plain.scale_offset(step * kBlocks));
      }
    } else {
      codes = pair_.read_bytes(step, quarter, 0);
      for_each_scale(step, [&](int row, int block, uint8_t scale) { scales[row] |= uint32_t{scale} << 8 * block; });
    }
    survey(codes, scales, ranges);
    if constexpr (kNibbles) {
      FALCHION_UNROLL
      for (int i = 0; i < 4; ++i) codes.word(i) = Fp4Word<F>::scatter(codes.word(i) ^ sign_flips(scales, i));
    }
    codes.store(unit(step), pair_.lane(quarter));
    if (quarter == 0) Scales::of_rows(scales[0], scales[1]).store(unit(step), pair_.lane(0));
  }

  FALCHION_HOST_DEVICE void record(int row, ScaleRange range) const { pair_.summaries[row] = range.summary(); }

  FALCHION_HOST_DEVICE void unpack(int step, int quarter) const {
    auto codes = Codes::load(unit(step), pair_.lane(quarter));
    const auto stored = Scales::load(unit(step), pair_.lane(0));
    uint32_t scales[2] = {};
    for_each_scale(step, [&](int row, int block, uint8_t& scale) {
      scales[row] |= uint32_t{stored.get(row, block)} << 8 * block;
      if (quarter == 0) scale = stored.get(row, block);
    });
    if constexpr (kNibbles) {
      FALCHION_UNROLL
      for (int i = 0; i < 4; ++i) codes.word(i) = Fp4Word<F>::gather(codes.word(i)) ^ sign_flips(scales, i);
    }
    pair_.write_bytes(step, quarter, codes);
  }

 private:
  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* unit(int step) const {
    return pair_.units + int64_t{step} * PackedLayout::unit_bytes(F);
  }

  /// Visits the step's plain scales that are not padding.
  template <class Visit>
  FALCHION_HOST_DEVICE void for_each_scale(int step, Visit visit) const {
    FALCHION_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = i / kBlocks;
      const int block = step * kBlocks + i % kBlocks;
      if (row >= pair_.rows || block >= pair_.plain.blocks) continue;
      visit(row, i % kBlocks, pair_.scales[row][pair_.plain.scale_offset(block)]);
    }
  }

  /// The GEMM ignores the sign of an E4M3 scale. This exclusive-or moves it into a word's codes, or out again.
  FALCHION_HOST_DEVICE static uint32_t sign_flips(const uint32_t (&scales)[2], int word) {
    if constexpr (Traits::kMx) return 0;
    const uint32_t signs = pick_bytes(scales[0], scales[1], word % 2 == 0 ? 0x5410 : 0x7632) & 0x80808080;
    return signs | signs >> 4;
  }

  /// Bit 7 of each byte whose low seven bits are `code` or more.
  FALCHION_HOST_DEVICE static uint32_t at_least(uint32_t bytes, uint32_t code) {
    return ((bytes & 0x7F7F7F7F) + (0x80 - code) * 0x01010101) & 0x80808080;
  }

  /// Before they are scattered, each word has the first row's codes in its low half.
  FALCHION_HOST_DEVICE static void survey(const Codes& codes, const uint32_t (&scales)[2], ScaleRange (&ranges)[2]) {
    constexpr uint32_t kE4M3Nan = 0x7F;
    constexpr uint32_t kE5M2Infinity = 0x7C;
    constexpr bool kInfinities = Traits::Element::kHasInfinity;
    if constexpr (Traits::kMx) {
      uint32_t any[2] = {};  // in each half of the step
      uint32_t nan = 0;
      uint32_t infinite = 0;
      FALCHION_UNROLL
      for (int i = 0; i < 4 * Codes::kPlanes; ++i) {
        any[i / Codes::kPlanes % 2] |= codes.word(i) & (kNibbles ? 0x77777777 : 0x7F7F7F7F);
        if constexpr (!kNibbles) nan |= at_least(codes.word(i), kInfinities ? kE5M2Infinity + 1 : kE4M3Nan);
        if constexpr (kInfinities) infinite |= at_least(codes.word(i), kE5M2Infinity);
      }
      FALCHION_UNROLL
      for (int row = 0; row < 2; ++row) {
        const uint32_t half = 0xFFFFU << 16 * row;
        ScaleRange& range = ranges[row];
        FALCHION_UNROLL
        for (int block = 0; block < kBlocks; ++block) {
          const int scale = int(scales[row] >> 8 * block & 0xFF);
          range.top = greater(range.top, scale);
          if (any[2 * block / kBlocks] & half) range.bottom = lesser(range.bottom, scale);
        }
        if (nan & half) range.top = RowSummary::kNan;
        if (infinite & half) range.bottom = ScaleRange::kBottomless;
      }
    } else {
      static_assert(kNibbles, "only the codes of MX formats are searched for NaN");
      FALCHION_UNROLL
      for (int row = 0; row < 2; ++row) {
        FALCHION_UNROLL
        for (int block = 0; block < kBlocks; ++block) {
          ranges[row].top = greater(ranges[row].top, int(scales[row] >> 8 * block & Scales::kMagnitude));
        }
        if (at_least(scales[row], kE4M3Nan)) ranges[row].top = RowSummary::kNan;
      }
    }
  }

  PairOfRows<F> pair_;
};

}  // namespace falchion::detail
