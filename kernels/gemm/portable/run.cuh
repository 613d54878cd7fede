// Runs: eight consecutive elements of an operand's row, with their scale.
//
// load() keeps what it reads as raw bits, so that no instruction waits for memory until widen() is called.
#pragma once

#include "chunk.cuh"
#include "common/params/portable.hpp"

namespace falchion::detail::gemm {

inline constexpr int kRun = PortableConfig::kRunElements;

template <class T>
FALCHION_DEVICE uint32_t bits_at(const uint8_t* address) {
  return *reinterpret_cast<const Unsigned<sizeof(T)>*>(address);
}

template <OperandConfig F>
class PlainRun {
  using Element = TypeOf<F.element>;
  static constexpr bool kNibbles = F.element == DType::kFloat4E2M1FNx2;
  static constexpr int kBits = kNibbles ? 4 : 8 * sizeof(Element);
  static constexpr int kPerWord = F.access == Access::kVector ? 32 / kBits : 1;
  using Words = Chunk<uint32_t, kRun / kPerWord>;

 public:
  FALCHION_DEVICE void aim(const OperandMatrix& matrix, int row) {
    data_ = matrix.data(row);
    odd_row_ = row % 2;
    if constexpr (F.scaled) scales_ = matrix.scales(row);
  }

  FALCHION_DEVICE void load(const OperandMatrix& matrix, int column) {
    const GemmOperand& operand = matrix.operand();
    const int left = int(operand.columns) - column;
    if constexpr (F.scaled) scale_ = left > 0 ? bits_at<TypeOf<F.scale>>(scales_ + matrix.scale_offset(column)) : 0;
    if constexpr (F.access == Access::kVector) {
      words_ = left > 0 ? reinterpret_cast<const Words*>(data_)[column / kRun] : Words{};
    } else {
      const int halve = kNibbles && !operand.pairs_down ? 1 : 0;
      const uint8_t* const first = data_ + (column >> halve) * operand.data.column_stride;
      FALCHION_UNROLL
      for (int i = 0; i < kRun; ++i) {
        words_.word[i] = i < left ? bits_at<Element>(first + (i >> halve) * operand.data.column_stride) : 0;
      }
    }
  }

  FALCHION_DEVICE void widen(const OperandMatrix& matrix, int /*column*/, float (&values)[kRun]) const {
    FALCHION_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const bool whole_byte = kNibbles && F.access == Access::kScalar;
      const int half = !whole_byte ? 0 : matrix.operand().pairs_down ? odd_row_ : i % 2;
      values[i] = value_of<Element>(code(i) >> 4 * half);
      if constexpr (F.scaled) values[i] *= value_of<TypeOf<F.scale>>(scale_);
    }
  }

  /// A run of 8-bit integers, as it is.
  [[nodiscard]] FALCHION_DEVICE uint64_t bytes() const {
    uint64_t all = 0;
    FALCHION_UNROLL
    for (int i = 0; i < kRun; i += kPerWord) all |= uint64_t{code(i)} << 8 * i;
    return all;
  }

 private:
  [[nodiscard]] FALCHION_DEVICE uint32_t code(int i) const { return words_.word[i / kPerWord] >> i % kPerWord * kBits; }

  const uint8_t* data_;
  const uint8_t* scales_;
  int odd_row_;
  Words words_;
  uint32_t scale_;
};

/// In the packed layout a run is one register of each of four neighbouring lanes. Its padding covers any step of K.
template <Format F>
class PackedRun {
  using Traits = FormatTraits<F>;
  using Scales = LaneScales<F>;
  static constexpr bool kNibbles = Traits::kPerByte == 2;

 public:
  FALCHION_DEVICE void aim(const OperandMatrix& matrix, int row) {
    units_ = matrix.units(row);
    row_ = row % kGroupRows;
  }

  FALCHION_DEVICE void load(const OperandMatrix& /*matrix*/, int column) {
    const uint8_t* const unit = units_ + int64_t{column / kStepColumns} * PackedLayout::unit_bytes(F);
    const int lane = row_ / 2 * 4;
    const int word = LaneCodes<F>::word_of(slice_of(column), register_of(column));
    FALCHION_UNROLL
    for (int i = 0; i < 4; ++i) words_[i] = bits_at<uint32_t>(unit + LaneCodes<F>::offset(lane + i, word));
    scales_ = bits_at<uint32_t>(unit + Scales::offset(lane) + 4 * Scales::word_of(row_ % 2, block_of(column)));
  }

  FALCHION_DEVICE void widen(const OperandMatrix& /*matrix*/, int column, float (&values)[kRun]) const {
    const uint32_t code = rotate_right(scales_, Scales::turn_of(row_ % 2, block_of(column)));
    const float scale = value_of<typename Traits::Scale>(code & Scales::kMagnitude);
    const int place = LaneCodes<F>::place_of(slice_of(column), register_of(column));
    FALCHION_UNROLL
    for (int i = 0; i < 4; ++i) {
      float2 pair;
      if constexpr (kNibbles) {
        constexpr float kUndo = power_of_two(BFloat16::kBias - Traits::Element::kBias);
        pair = ptx::widen<BFloat16>(Fp4Word<F>::pair(words_[i], place));
        pair = {pair.x * kUndo, pair.y * kUndo};
      } else {
        const uint32_t codes = words_[i] >> place * 16;
        pair = {value_of<typename Traits::Element>(codes), value_of<typename Traits::Element>(codes >> 8)};
      }
      values[2 * i] = pair.x * scale;
      values[2 * i + 1] = pair.y * scale;
    }
  }

 private:
  FALCHION_DEVICE static int block_of(int column) { return column % kStepColumns / Traits::kBlock; }
  FALCHION_DEVICE static int slice_of(int column) { return column % kStepColumns / (2 * kRun); }
  [[nodiscard]] FALCHION_DEVICE int register_of(int column) const { return column / kRun % 2 * 2 + row_ % 2; }

  const uint8_t* units_;
  int row_;
  uint32_t words_[4];
  uint32_t scales_;
};

}  // namespace falchion::detail::gemm
