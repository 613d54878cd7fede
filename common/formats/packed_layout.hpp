// The layout of packed weights: what each GEMM thread needs, in the order in which it needs it.
//
// A matrix is padded with zeros to whole groups of 64 rows and to an even number of steps of 64 columns. One step of
// one group is a unit, and a group's units follow each other, so any run of steps is a single bulk copy. After the
// last group comes a RowSummary for each row.
//
// A unit holds its codes, then its scales. It feeds a warpgroup: four wgmmas, each a slice of 16 columns. Lane l of
// the 128 holds rows 2(l/4) and 2(l/4) + 1, and in each slice fills four registers with two elements each:
//
//     register r: row 2(l/4) + r%2, columns 8(r/2) + 2(l%4) and the next
//
// An 8-bit wgmma wants four neighbouring columns in a register, which two neighbouring lanes hold between them. So a
// word keeps to one half of the slices, r/2, and a lane finds its 8-bit operand in whole words of two lanes.
//
// Integer formats have the same codes, in units of two steps: see IntegerUnit.
#pragma once

#include "falchion/common/format.hpp"

namespace falchion::detail {

/// Changes whenever the meaning of a packed byte does.
inline constexpr int kPackedLayoutVersion = 2;

/// Formats with scales of one byte have units of one step, with LaneCodes and LaneScales.
FALCHION_HOST_DEVICE constexpr bool has_packed_layout(Format format) { return bytes_of(info_of(format).scale) == 1; }

/// These have an IntegerUnit.
FALCHION_HOST_DEVICE constexpr bool is_integer_format(Format format) { return info_of(format).is_integer(); }

/// The other formats are packed as plain tensors with aligned rows.
FALCHION_HOST_DEVICE constexpr bool has_units(Format format) {
  return has_packed_layout(format) || is_integer_format(format);
}

inline constexpr int kGroupRows = 64;
inline constexpr int kGroupLanes = 128;
inline constexpr int kStepColumns = 64;
inline constexpr int kStepSlices = 4;

/// What the GEMM must know about a row's scales before it decodes any of them. For integer formats a scale here is the
/// biased FP32 exponent of its magnitude, one that is not finite counts as NaN, and a non-zero block is one whose scale
/// is.
struct RowSummary {
  static constexpr uint8_t kNan = 255;
  static constexpr uint8_t kInfinite = 255;  ///< the exponent_range of a row that holds an Inf code

  uint8_t top;             ///< kNan if the row holds a NaN; otherwise its largest scale. For E4M3, 0 means unknown
  uint8_t exponent_range;  ///< how many exponents below `top` the smallest scale of a non-zero block lies, or kInfinite
};

/// A unit of an integer format: 64 rows by two steps, with all that differs between weights of one format.
///
///     codes of step 0 | scale[block][64 rows] | zero_point[block][64 rows], if any | codes of step 1
///
/// With the scales in the middle, either step and its scales are one contiguous copy, of the same size. INT4 words are
/// NibbleFp4's. Padding has the zero point for its code, and a block of nothing but padding has a scale of 0.
struct IntegerUnit {
  static constexpr int kColumns = 2 * kStepColumns;

  Format format;
  DType scale;
  bool has_zero_points;

  bool operator==(const IntegerUnit&) const = default;

  /// None where a row has one scale, which then lies after the summaries.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int blocks() const {
    return info_of(format).one_scale_per_row() ? 0 : kColumns / info_of(format).block;
  }
  /// Of one row's scale and zero point.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int block_bytes() const {
    return bytes_of(scale) + int{has_zero_points};
  }
  /// Of one step.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int code_bytes() const {
    return kGroupRows * kStepColumns / info_of(format).elements_per_byte();
  }
  /// Of one step's codes with all the scales. That copy starts `step * code_bytes()` into the unit.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int step_bytes() const {
    return code_bytes() + blocks() * kGroupRows * block_bytes();
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int bytes() const { return step_bytes() + code_bytes(); }

  // From the start of the unit, for step 0 or 1, and a block and row of the unit.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int codes_offset(int step) const { return step * step_bytes(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int scale_offset(int block, int row) const {
    return code_bytes() + (block * kGroupRows + row) * bytes_of(scale);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int zero_point_offset(int block, int row) const {
    return scale_offset(blocks(), 0) + block * kGroupRows + row;
  }
};

/// One matrix: its groups, its summaries, and for integers the scales of whole rows, their zero points, and the order
/// of its columns, each only if it has them.
struct PackedLayout {
  Format format;
  int64_t rows;
  int64_t columns;
  // What an integer format leaves open.
  DType scale = DType::kFloat32;
  bool has_zero_points = false;
  bool has_column_order = false;

  FALCHION_HOST_DEVICE static constexpr int code_bytes(Format format) {
    return kGroupRows * kStepColumns / info_of(format).elements_per_byte();
  }
  /// For a format that has_packed_layout().
  FALCHION_HOST_DEVICE static constexpr int unit_bytes(Format format) {
    return code_bytes(format) + kGroupRows * kStepColumns / info_of(format).block;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr IntegerUnit integer_unit() const {
    return {format, scale, has_zero_points};
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t groups() const { return ceil_div(rows, kGroupRows); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t steps() const { return 2 * ceil_div(columns, 2 * kStepColumns); }
  /// Of the unit that holds a step.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t unit_offset(int64_t group, int64_t step) const {
    if (is_integer_format(format)) return (group * steps() + step) / 2 * integer_unit().bytes();
    return (group * steps() + step) * unit_bytes(format);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t summary_offset(int64_t row) const {
    return unit_offset(groups(), 0) + row * int{sizeof(RowSummary)};
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t row_scale_offset(int64_t row) const {
    return summary_offset(groups() * kGroupRows) + row * bytes_of(scale);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t row_zero_point_offset(int64_t row) const {
    return row_scale_offset(groups() * kGroupRows) + row;
  }
  /// An int32 for each column, padding included: the tokens' column that it multiplies. No GEMM reads them. A pass
  /// before it gathers the tokens.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t column_order_offset() const {
    const bool row_scales = info_of(format).one_scale_per_row();
    return row_scale_offset(0) + (row_scales ? groups() * kGroupRows * integer_unit().block_bytes() : 0);
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int64_t bytes() const {
    return column_order_offset() + (has_column_order ? steps() * kStepColumns * 4 : 0);
  }
};

struct alignas(16) Words4 {
  uint32_t word[4];
};

/// One lane's codes in a unit. They are stored in planes of 16 bytes a lane, so that a warp's loads are contiguous.
template <Format F>
struct LaneCodes {
  static constexpr int kPlanes = 2 / FormatTraits<F>::kPerByte;

  Words4 plane[kPlanes];

  /// Which word holds register r of a slice, and where: one of an Fp4Word's four places, or one of two 16-bit halves.
  FALCHION_HOST_DEVICE static constexpr int word_of(int slice, int r) {
    return kPlanes == 1 ? 2 * (r / 2) + slice / 2 : 4 * (r / 2) + slice;
  }
  FALCHION_HOST_DEVICE static constexpr int place_of(int slice, int r) {
    return kPlanes == 1 ? 2 * (r % 2) + slice % 2 : r % 2;
  }

  /// Where word(index) lies in a unit. Neighbouring lanes trade places in the second plane, so that loads which take
  /// both planes at once meet no bank conflict.
  FALCHION_HOST_DEVICE static constexpr int offset(int lane, int index) {
    return (index / 4 * kGroupLanes + (lane ^ index / 4)) * int{sizeof(Words4)} + index % 4 * 4;
  }

  FALCHION_HOST_DEVICE static LaneCodes load(const uint8_t* unit, int lane) {
    LaneCodes codes;
    for (int i = 0; i < kPlanes; ++i) codes.plane[i] = *reinterpret_cast<const Words4*>(unit + offset(lane, 4 * i));
    return codes;
  }
  FALCHION_HOST_DEVICE void store(uint8_t* unit, int lane) const {
    for (int i = 0; i < kPlanes; ++i) *reinterpret_cast<Words4*>(unit + offset(lane, 4 * i)) = plane[i];
  }

  FALCHION_HOST_DEVICE uint32_t& word(int index) { return plane[index / 4].word[index % 4]; }
  [[nodiscard]] FALCHION_HOST_DEVICE uint32_t word(int index) const { return plane[index / 4].word[index % 4]; }
};

/// The scales of a lane's two rows in a unit: the first row's, then the second's. Four lanes share them.
template <Format F>
struct alignas(2 * kStepColumns / FormatTraits<F>::kBlock) LaneScales {
  static constexpr int kPerRow = kStepColumns / FormatTraits<F>::kBlock;
  static constexpr int kWords = 2 * kPerRow / 4;
  static_assert(info_of(F).block_rows == 1 && (kPerRow == 4 || (kPerRow == 2 && FormatTraits<F>::kMx)),
                "the packed layout holds blocks of 16 along a row, or MX blocks of 32");
  /// E4M3 scales are stored rotated to where BF16 wants their exponent and mantissa, which saves the GEMM a shift.
  static constexpr int kRotation = FormatTraits<F>::kMx ? 0 : 4;

  /// The bits of a scale that count. Packing moves the sign of an E4M3 scale into the block's codes.
  static constexpr uint8_t kMagnitude = FormatTraits<F>::kMx ? 0xFF : 0x7F;

  uint32_t word[kWords];

  FALCHION_HOST_DEVICE static constexpr int offset(int lane) {
    return PackedLayout::code_bytes(F) + lane / 4 * int{sizeof(LaneScales)};
  }
  FALCHION_HOST_DEVICE static LaneScales load(const uint8_t* unit, int lane) {
    return *reinterpret_cast<const LaneScales*>(unit + offset(lane));
  }
  FALCHION_HOST_DEVICE void store(uint8_t* unit, int lane) const {
    *reinterpret_cast<LaneScales*>(unit + offset(lane)) = *this;
  }

  /// Which word holds a scale, and how it comes out of that word.
  FALCHION_HOST_DEVICE static constexpr int word_of(int row, int block) { return (row * kPerRow + block) / 4; }
  FALCHION_HOST_DEVICE static constexpr int turn_of(int row, int block) {
    return kRotation + (row * kPerRow + block) % 4 * 8;
  }

  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t get(int row, int block) const {
    return uint8_t(rotate_right(word[word_of(row, block)], turn_of(row, block)));
  }

  /// Byte b of each argument is that row's scale for block b.
  FALCHION_HOST_DEVICE static LaneScales of_rows(uint32_t first, uint32_t second) {
    if constexpr (kWords == 1) {
      return {{first | second << 16}};
    } else {
      return {{rotate_right(first, -kRotation), rotate_right(second, -kRotation)}};
    }
  }
};

/// Eight E2M1 codes in a word. Place p has its first code in nibble p of the low half and its second in nibble p of the
/// high half, so that prmt can look whole nibbles up as FP8.
struct NibbleFp4 {
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kMagnitudes = 0x01C001C0;

  struct Merge {
    FALCHION_HOST_DEVICE constexpr uint32_t operator()(uint32_t mask, uint32_t under, uint32_t elsewhere) const {
      return (under & mask) | (elsewhere & ~mask);
    }
  };

  /// As ScatteredFp4::pair(), for a `lift` of 0 or 3. Two places share each merge of signs with lowered magnitudes:
  /// those that then do not collide. All shifts but one go left, which the multiplier can do while logic is busy.
  template <class Merger = Merge>
  FALCHION_HOST_DEVICE static constexpr uint32_t pair(uint32_t word, int place, int lift = 0, Merger merge = {}) {
    const int gap = 6 - lift;
    const int up = lift == 0 ? 8 - place / 2 * 8 : 4 - place % 2 * 4;
    const uint32_t merged =
        merge(lift == 0 ? 0x88008800 : 0x80808080, word << up, up == 0 ? word >> gap : word << (up - gap));
    return merged << (12 - 4 * place - up) & (kSigns | kMagnitudes << lift);
  }

  /// Byte p of `bytes` holds place p's two codes, as the ecosystem's layout has them.
  FALCHION_HOST_DEVICE static constexpr uint32_t scatter(uint32_t bytes) {
    return exchange(exchange(bytes, 0x00F000F0, 4), 0x0000FF00, 8);
  }
  FALCHION_HOST_DEVICE static constexpr uint32_t gather(uint32_t word) {
    return exchange(exchange(word, 0x0000FF00, 8), 0x00F000F0, 4);
  }

 private:
  /// Swaps the bits under `mask` with those `distance` above them.
  FALCHION_HOST_DEVICE static constexpr uint32_t exchange(uint32_t word, uint32_t mask, int distance) {
    return (word & ~(mask | mask << distance)) | (word >> distance & mask) | (word & mask) << distance;
  }
};

/// Eight E2M1 codes in a word, with their bits scattered so that eight instructions make four BF16 pairs of them.
///
/// A code whose sign is in bit 15 and whose magnitude is in bits 8 to 6 is the BF16 number value * 2^-126. Rotating
/// the word right by 0, 3 and 6 brings three places' codes there. The fourth place's take the bits left over, 0,
/// 1, 3 and 4 of each half, and one multiplication moves all four at once: its partial products do not overlap.
struct ScatteredFp4 {
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kMagnitudes = 0x01C001C0;

  /// Place r's two codes, with the magnitudes `lift` bits above their BF16 place.
  FALCHION_HOST_DEVICE static constexpr uint32_t pair(uint32_t word, int r, int lift = 0) {
    const uint32_t source = r < 3 ? word : (word & 0x001B001B) * (1 << 2 | 1 << 7 | 1 << 12);
    const int turn = r < 3 ? 3 * r : 0;
    return (rotate_right(source, turn) & kSigns) | (rotate_right(source, turn - lift) & kMagnitudes << lift);
  }

  /// Byte r of `bytes` holds place r's two codes, as the ecosystem's layout has them.
  FALCHION_HOST_DEVICE static constexpr uint32_t scatter(uint32_t bytes) {
    const uint32_t nibbles = NibbleFp4::scatter(bytes);
    uint32_t word = (nibbles >> 13 & 0x00030003) | (nibbles >> 12 & 0x00080008) | (nibbles >> 8 & 0x00100010);
    FALCHION_UNROLL
    for (int r = 0; r < 3; ++r) {
      word |=
          (rotate_right(nibbles, r - 12) & rotate_right(kSigns, -3 * r)) | (nibbles << (6 - r) & kMagnitudes << 3 * r);
    }
    return word;
  }

  FALCHION_HOST_DEVICE static constexpr uint32_t gather(uint32_t word) {
    uint32_t bytes = 0;
    for (int r = 0; r < 4; ++r) {
      const uint32_t placed = pair(word, r);
      const uint32_t codes = (placed & kSigns) >> 12 | (placed & kMagnitudes) >> 6;
      bytes |= ((codes | codes >> 12) & 0xFF) << 8 * r;
    }
    return bytes;
  }
};

template <Format F>
using Fp4Word = Either<FormatTraits<F>::kMx || FormatTraits<F>::kInteger, NibbleFp4, ScatteredFp4>;

}  // namespace falchion::detail
