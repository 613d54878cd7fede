// Moves bytes between the ecosystem's layout and the packed one, in independent pieces: a thread each on the GPU,
// a loop on the CPU. Every byte pattern survives the round trip.
#pragma once

#include "falchion/common/packed_layout.hpp"
#include "falchion/common/rows.hpp"

namespace falchion::detail {

/// A stack of matrices in both layouts.
struct PackParams {
  QuantizedRows plain;
  uint8_t* packed;
  PackedLayout layout;  ///< of one matrix
  int64_t matrices;

  [[nodiscard]] FALCHION_HOST_DEVICE int64_t units() const { return matrices * layout.groups() * layout.steps(); }
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t padded_rows() const { return matrices * layout.groups() * kGroupRows; }
};

/// One unit, and the part of the plain tensor that it stands for.
template <Format F>
class UnitMover {
  using Traits = FormatTraits<F>;
  static constexpr int kBlocksPerStep = LaneScales<F>::kPerRow;
  static constexpr int kRegisterBytes = 2 / Traits::kPerByte;
  static constexpr int kWordsPerBlock = Traits::kBlock / 16 * kRegisterBytes;

 public:
  FALCHION_HOST_DEVICE UnitMover(const PackParams& params, int64_t unit) : plain_(params.plain) {
    const PackedLayout& layout = params.layout;
    const int64_t step = unit % layout.steps();
    const int64_t group = unit / layout.steps() % layout.groups();
    const int64_t matrix = unit / layout.steps() / layout.groups();
    unit_ = params.packed + matrix * layout.bytes() + layout.unit_offset(group, step);
    first_row_ = matrix * layout.rows + group * kGroupRows;
    first_block_ = step * kBlocksPerStep;
    rows_ = int(lesser(layout.rows - group * kGroupRows, kGroupRows));
    blocks_ = int(lesser(plain_.blocks - first_block_, kBlocksPerStep));
  }

  FALCHION_HOST_DEVICE void pack(int lane) const {
    LaneCodes<F> codes{};
    LaneScales<F> scales{};
    for_each_block(lane, [&](int row, int block, uint8_t& scale, uint8_t* bytes) {
      const uint8_t scale_code = scale;
      scales.set(row, block, scale_code);
      for_each_byte(lane, row, block, [&](int64_t offset, int word, int shift) {
        codes.word(word) |= (bytes[offset] ^ LaneScales<F>::sign_flips(scale_code)) << shift;
      });
    });
    if constexpr (Traits::kPerByte == 2) {
      for (int slice = 0; slice < kStepSlices; ++slice) codes.word(slice) = ScatteredFp4::scatter(codes.word(slice));
    }
    codes.store(unit_, lane);
    if (lane % 4 == 0) scales.store(unit_, lane);
  }

  FALCHION_HOST_DEVICE void unpack(int lane) const {
    auto codes = LaneCodes<F>::load(unit_, lane);
    const auto scales = LaneScales<F>::load(unit_, lane);
    if constexpr (Traits::kPerByte == 2) {
      for (int slice = 0; slice < kStepSlices; ++slice) codes.word(slice) = ScatteredFp4::gather(codes.word(slice));
    }
    for_each_block(lane, [&](int row, int block, uint8_t& scale, uint8_t* bytes) {
      const uint8_t scale_code = scales.get(row, block);
      if (lane % 4 == 0) scale = scale_code;
      for_each_byte(lane, row, block, [&](int64_t offset, int word, int shift) {
        bytes[offset] = uint8_t(codes.word(word) >> shift ^ LaneScales<F>::sign_flips(scale_code));
      });
    });
  }

 private:
  /// Visits the blocks of the lane's two rows that are not padding, with their plain scale and row.
  template <class Visit>
  FALCHION_HOST_DEVICE void for_each_block(int lane, Visit visit) const {
    FALCHION_UNROLL
    for (int row = 0; row < 2; ++row) {
      if (lane / 4 * 2 + row >= rows_) continue;
      const int64_t index = first_row_ + lane / 4 * 2 + row;
      uint8_t* const bytes = plain_.data.row(index);
      uint8_t* const scales = plain_.scales<F>(index);
      FALCHION_UNROLL
      for (int block = 0; block < kBlocksPerStep; ++block) {
        if (block < blocks_) visit(row, block, scales[plain_.scale_offset(first_block_ + block)], bytes);
      }
    }
  }

  /// Visits the lane's quarter of a block: where each byte lies in the plain row, and where in the lane's words.
  template <class Visit>
  FALCHION_HOST_DEVICE void for_each_byte(int lane, int row, int block, Visit visit) const {
    FALCHION_UNROLL
    for (int i = 0; i < Traits::kBlockBytes / 4; ++i) {
      const int octet = i / kRegisterBytes;  // eight columns: two for each of four lanes
      const int64_t plain =
          (first_block_ + block) * Traits::kBlockBytes + (4 * octet + lane % 4) * kRegisterBytes + i % kRegisterBytes;
      if (plain >= plain_.data.width) continue;
      const int packed = (2 * octet + row) * kRegisterBytes + i % kRegisterBytes;
      visit(plain * plain_.data.column_stride, block * kWordsPerBlock + packed / 4, packed % 4 * 8);
    }
  }

  const QuantizedRows& plain_;
  uint8_t* unit_;
  int64_t first_row_;
  int64_t first_block_;
  int rows_;
  int blocks_;
};

/// The range of a row's scales, gathered over its blocks in any order.
struct ScaleRange {
  uint32_t top = 0;
  uint32_t bottom = 255;

  [[nodiscard]] FALCHION_HOST_DEVICE RowSummary summary() const {
    return {uint8_t(top), uint8_t(top == RowSummary::kNan || bottom > top ? 0 : top - bottom)};
  }
};

/// One row of the padded matrices, and its RowSummary.
template <Format F>
class RowSurvey {
  using Traits = FormatTraits<F>;

 public:
  FALCHION_HOST_DEVICE RowSurvey(const PackParams& params, int64_t padded_row) : plain_(params.plain) {
    const PackedLayout& layout = params.layout;
    const int64_t matrix = padded_row / (layout.groups() * kGroupRows);
    const int64_t row = padded_row % (layout.groups() * kGroupRows);
    summary_ = reinterpret_cast<RowSummary*>(params.packed + matrix * layout.bytes() + layout.summary_offset(row));
    row_ = matrix * layout.rows + row;
    blocks_ = row < layout.rows ? plain_.blocks : 0;
  }

  /// The range over blocks `first`, `first + stride` and so on.
  [[nodiscard]] FALCHION_HOST_DEVICE ScaleRange scan(int first, int stride) const {
    ScaleRange range;
    for (int64_t block = first; block < blocks_; block += stride) {
      const uint32_t scale = plain_.scales<F>(row_)[plain_.scale_offset(block)];
      if constexpr (Traits::kMx) {
        constexpr uint32_t kMagnitudes = Traits::kPerByte == 2 ? 0x77 : 0x7F;
        const uint8_t* const bytes = plain_.data.row(row_);
        uint32_t peak = 0;
        const int64_t end = lesser((block + 1) * Traits::kBlockBytes, plain_.data.width);
        for (int64_t i = block * Traits::kBlockBytes; i < end; ++i) {
          peak = greater(peak, bytes[i * plain_.data.column_stride] & kMagnitudes);
        }
        range.top = greater(range.top, peak == kE4M3Nan ? RowSummary::kNan : scale);
        if (peak != 0) range.bottom = lesser(range.bottom, scale);
      } else if ((scale & 0x7F) == kE4M3Nan) {
        range.top = RowSummary::kNan;
      }
    }
    return range;
  }

  FALCHION_HOST_DEVICE void record(ScaleRange range) const { *summary_ = range.summary(); }

 private:
  static constexpr uint32_t kE4M3Nan = 0x7F;

  const QuantizedRows& plain_;
  RowSummary* summary_;
  int64_t row_;
  int64_t blocks_;
};

}  // namespace falchion::detail
