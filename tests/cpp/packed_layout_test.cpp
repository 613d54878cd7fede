#include "common/formats/packed_layout.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "falchion/falchion.hpp"

namespace falchion::detail {
namespace {

int block_bytes(Format format) { return info_of(format).block / info_of(format).elements_per_byte(); }

/// What pair() is defined to give for a byte of two codes.
uint32_t placed(uint32_t byte, int lift) {
  const auto one = [&](uint32_t code) { return (code & 8) << 12 | (code & 7) << (6 + lift); };
  return one(byte & 15) | one(byte >> 4) << 16;
}

/// Each bit of a result copies one bit of the word, so all the values of any two places show every leak between them.
template <class Word>
void expect_every_pair_of_places() {
  for (int first = 0; first < 4; ++first) {
    for (int second = 0; second < first; ++second) {
      for (uint32_t both = 0; both < 1 << 16; ++both) {
        const uint32_t bytes = (both & 0xFF) << 8 * first | both >> 8 << 8 * second;
        const uint32_t word = Word::scatter(bytes);
        ASSERT_EQ(Word::gather(word), bytes);
        for (int i = 0; i < 8; ++i) {
          ASSERT_EQ(Word::pair(word, i / 2, i % 2 * 3), placed(bytes >> i / 2 * 8 & 0xFF, i % 2 * 3)) << bytes;
        }
      }
    }
  }
}

TEST(Fp4Word, NibblesGiveTheDefinedPairs) {
  EXPECT_EQ(NibbleFp4::scatter(0xFE5A3210), 0xF531EA20);
  expect_every_pair_of_places<NibbleFp4>();
}

TEST(Fp4Word, ScatteredBitsGiveTheDefinedPairs) { expect_every_pair_of_places<ScatteredFp4>(); }

TEST(LaneCodes, NeighboursTradePlacesInTheSecondPlane) {
  using Codes = LaneCodes<Format::kMxfp8>;
  EXPECT_EQ(Codes::offset(6, 3), 6 * 16 + 12);
  EXPECT_EQ(Codes::offset(6, 5), (128 + 7) * 16 + 4);
  EXPECT_EQ(Codes::offset(7, 4), (128 + 6) * 16);
}

/// A weight on the CPU, in both layouts.
struct Weight {
  Format format;
  int64_t rows;
  int64_t columns;
  QuantizedShapes shapes = falchion::quantized_shapes({rows, columns}, format);
  std::vector<uint8_t> data = std::vector<uint8_t>(shapes.data.product());
  std::vector<uint8_t> scale = std::vector<uint8_t>(shapes.scale.product());
  PackedLayout layout{format, rows, columns};
  std::vector<Words4> buffer = std::vector<Words4>(layout.bytes() / sizeof(Words4));

  uint8_t& byte_at(int64_t row, int64_t byte) { return data[row * shapes.data.back() + byte]; }
  uint8_t& scale_at(int64_t row, int64_t block) { return scale[row * shapes.scale.back() + block]; }

  const uint8_t* packed() {
    const auto bytes = [](void* start, const Dims& shape) {
      return TensorSpan::contiguous(start, DType::kUint8, shape);
    };
    pack({bytes(data.data(), shapes.data), bytes(scale.data(), shapes.scale), format},
         bytes(buffer.data(), {layout.bytes()}));
    return reinterpret_cast<const uint8_t*>(buffer.data());
  }
};

template <Format F>
void expect_registers_in_place(int64_t columns) {
  using Traits = FormatTraits<F>;
  using Codes = LaneCodes<F>;
  Weight w{F, 71, columns};
  std::mt19937 random(uint32_t(columns) + 1);
  for (uint8_t& byte : w.data) byte = uint8_t(random());
  for (uint8_t& byte : w.scale) byte = uint8_t(random() & LaneScales<F>::kMagnitude);
  const uint8_t* const packed = w.packed();

  for (int row = 0; row < 2 * kGroupRows; ++row) {
    for (int column = 0; column < w.layout.steps() * kStepColumns; column += 2) {
      const uint8_t* const unit = packed + w.layout.unit_offset(row / kGroupRows, column / kStepColumns);
      const int lane = row % kGroupRows / 2 * 4 + column % 8 / 2;
      const int slice = column % kStepColumns / 16;
      const int r = column % 16 / 8 * 2 + row % 2;
      const uint32_t word = Codes::load(unit, lane).word(Codes::word_of(slice, r));
      const int place = Codes::place_of(slice, r);
      const bool inside = row < w.rows && column < columns;
      if constexpr (Traits::kPerByte == 2) {
        ASSERT_EQ(Fp4Word<F>::pair(word, place), inside ? placed(w.byte_at(row, column / 2), 0) : 0);
      } else {
        ASSERT_EQ(word >> 16 * place & 0xFFFF, inside ? w.byte_at(row, column) | w.byte_at(row, column + 1) << 8 : 0);
      }
      if (!inside) continue;
      ASSERT_EQ(LaneScales<F>::load(unit, lane).get(row % 2, column % kStepColumns / Traits::kBlock),
                w.scale_at(row, column / Traits::kBlock));
    }
  }
}

TEST(PackedLayout, EveryRegisterIsWhereTheGemmLooks) {
  for (const int64_t columns : {256, 192, 224, 150}) {
    expect_registers_in_place<Format::kNvfp4>(columns);
    expect_registers_in_place<Format::kMxfp4>(columns);
    expect_registers_in_place<Format::kMxfp8>(columns);
    expect_registers_in_place<Format::kMxfp8E5M2>(columns);
  }
}

/// The top and exponent range of `row`, whose scales are 120, 100, 90 and 130, with `code` in one byte of block 1 and a
/// small number in block 0. The row beside it must stay empty.
std::pair<int, int> summary_with(Format format, uint8_t code, int row, int byte) {
  Weight w{format, 2, 4 * info_of(format).block};
  const uint8_t scales[] = {120, 100, 90, 130};
  for (int block = 0; block < 4; ++block) w.scale_at(row, block) = scales[block];
  w.byte_at(row, 0) = 1;
  w.byte_at(row, block_bytes(format) + byte) = code;
  const auto* const summaries = reinterpret_cast<const RowSummary*>(w.packed() + w.layout.summary_offset(0));
  EXPECT_EQ(summaries[1 - row].top + summaries[1 - row].exponent_range, 0);
  return {summaries[row].top, summaries[row].exponent_range};
}

TEST(RowSummary, CoversTheNonZeroBlocksAndMarksNanAndInf) {
  const struct {
    Format format;
    uint8_t code;
    std::pair<int, int> summary;
  } cases[] = {{Format::kMxfp4, 0x88, {130, 10}},     {Format::kMxfp4, 0x10, {130, 30}},
               {Format::kMxfp4, 0x7F, {130, 30}},     {Format::kMxfp8, 0x80, {130, 10}},
               {Format::kMxfp8, 0xFE, {130, 30}},     {Format::kMxfp8, 0xFF, {255, 0}},
               {Format::kMxfp8E5M2, 0x7B, {130, 30}}, {Format::kMxfp8E5M2, 0xFC, {130, 255}},
               {Format::kMxfp8E5M2, 0x7D, {255, 0}},  {Format::kNvfp4, 0x77, {120, 0}}};
  for (const auto& [format, code, summary] : cases) {
    for (int i = 0; i < 2 * block_bytes(format); ++i) {
      EXPECT_EQ(summary_with(format, code, i % 2, i / 2), summary) << info_of(format).name << ' ' << int{code};
    }
  }
}

}  // namespace
}  // namespace falchion::detail
