// Integer weights through the C++ API, and the bytes of their packed layout.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <falchion/falchion.hpp>
#include <numeric>
#include <random>
#include <vector>

#include "common/formats/packing.hpp"
#include "core/quantized.hpp"
#include "error_of.hpp"

namespace falchion {
namespace {

using namespace detail;

struct Integers : testing::Test {
  std::deque<std::vector<uint8_t>> memory;
  std::mt19937 random{7};  // NOLINT(bugprone-random-generator-seed): a failure must repeat

  TensorSpan empty(DType dtype, const Dims& shape) {
    return TensorSpan::contiguous(memory.emplace_back(shape.product() * bytes_of(dtype), 0x55).data(), dtype, shape);
  }

  template <class T>
  static std::span<T> elements(const TensorSpan& tensor) {
    return {static_cast<T*>(tensor.data), size_t(tensor.shape.product())};
  }

  TensorSpan normal(const Dims& shape) {
    const TensorSpan tensor = empty(DType::kFloat32, shape);
    std::normal_distribution<float> values;
    std::ranges::generate(elements<float>(tensor), [&] { return values(random); });
    return tensor;
  }

  /// With FP16 scales and zero points.
  QuantizedTensor unwritten(Format format, const Dims& shape) {
    const QuantizedShapes shapes = quantized_shapes(shape, format);
    return {.data = empty(DType::kUint8, shapes.data),
            .scale = empty(DType::kFloat16, shapes.scale),
            .format = format,
            .zero_point = empty(DType::kUint8, shapes.scale)};
  }

  QuantizedTensor quantized(Format format, const Dims& shape) {
    const QuantizedTensor q = unwritten(format, shape);
    quantize(normal(shape), q);
    return q;
  }

  PackOptions shuffled(int64_t k) {
    const TensorSpan order = empty(DType::kInt32, {k});
    const std::span columns = elements<int32_t>(order);
    std::iota(columns.begin(), columns.end(), 0);
    std::ranges::shuffle(columns, random);
    return {order};
  }
};

TEST_F(Integers, TheLayoutIsAsDescribed) {
  constexpr int kN = 70;
  constexpr int kK = 200;
  constexpr int kBlocks = 7;
  const QuantizedTensor q = quantized(Format::kInt4Block1x32, {kN, kK});
  const PackedWeight w = pack(q, empty(DType::kUint8, {packed_bytes(q)}));
  const uint8_t* const packed = elements<uint8_t>(w.buffer).data();
  constexpr int kCodes = 64 * 64 / 2;
  constexpr int kUnit = 2 * kCodes + 4 * 64 * 3;
  ASSERT_EQ(w.buffer.shape[0], 4 * kUnit + 128 * 2);

  for (int row = 0; row < kN; ++row) {
    int top = 0;
    for (int column = 0; column < 256; ++column) {
      const uint8_t* const unit = packed + (row / 64 * 2 + column / 128) * kUnit;
      const int place = column % 128 / 32 * 64 + row % 64;
      const auto scale = read_at<Float16>(unit + kCodes + 2 * place);
      const int zero_point = unit[kCodes + 4 * 64 * 2 + place];
      const int lane = row % 64 / 2 * 4 + column % 8 / 2;
      const int word = column % 16 / 8 * 2 + column % 64 / 32;
      const int nibble = column % 2 * 4 + row % 2 * 2 + column % 32 / 16;
      const auto codes = read_at<uint32_t>(unit + column % 128 / 64 * (kUnit - kCodes) + 16 * lane + 4 * word);
      const int code = int(codes >> 4 * nibble & 15);
      top = greater(top, int(bits_of(float(scale)) >> 23));
      if (column >= kK) {
        ASSERT_EQ(code, zero_point) << row << ' ' << column;
        continue;
      }
      ASSERT_EQ(code, elements<uint8_t>(q.data)[(row * kK + column) / 2] >> column % 2 * 4 & 15)
          << row << ' ' << column;
      ASSERT_EQ(scale.bits(), elements<uint16_t>(q.scale)[row * kBlocks + column / 32]);
      ASSERT_EQ(zero_point, elements<uint8_t>(q.zero_point.value_or(TensorSpan{}))[row * kBlocks + column / 32]);
    }
    EXPECT_EQ(packed[4 * kUnit + 2 * row], top);
  }
}

TEST_F(Integers, ExpertsArePackedOneAtATimeWithAnOrderEach) {
  constexpr int64_t kExperts = 3;
  constexpr int64_t kN = 9;
  constexpr int64_t kK = 134;
  for (const Format format : kIntegerFormats) {
    SCOPED_TRACE(info_of(format).name);
    const QuantizedTensor stack = unwritten(format, {kExperts, kN, kK});
    const int64_t bytes = packed_bytes(stack, shuffled(kK));
    const PackedWeight w = packed_weight(empty(DType::kUint8, {bytes}).data, stack, shuffled(kK));
    const TensorSpan x = normal({kExperts, kK});
    std::vector<double> expected(kExperts * kN);
    for (const int64_t expert : {2, 0, 1}) {
      const QuantizedTensor q = quantized(format, {kN, kK});
      const PackOptions options = shuffled(kK);
      const std::span order = elements<int32_t>(options.columns.value_or(TensorSpan{}));
      pack(q, w, expert, options);
      const TensorSpan stored = column_order(w).value_or(TensorSpan{});
      EXPECT_TRUE(
          std::equal(order.begin(), order.end(), static_cast<int32_t*>(stored.data) + expert * stored.strides[0]));

      const TensorSpan values = empty(DType::kFloat32, {kN, kK});
      dequantize(q, values);
      for (int64_t i = 0; i < kN * kK; ++i) {
        expected[expert * kN + i / kK] += elements<float>(values)[i] * elements<float>(x)[expert * kK + order[i % kK]];
      }
    }
    const int32_t ends[] = {1, 2, 3};
    const TensorSpan out = empty(DType::kFloat32, {kExperts, kN});
    grouped_linear(x, w, TensorSpan::contiguous(ends, DType::kInt32, {kExperts}), out);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(elements<float>(out)[i], expected[i], 1e-4);
  }
}

TEST_F(Integers, WhatDoesNotFitIsRefusedBeforeAnythingIsWritten) {
  const Format format = Format::kInt8Row;
  QuantizedTensor q = quantized(format, {4, 8});
  const PackOptions options = shuffled(8);
  const QuantizedTensor stack = unwritten(format, {2, 4, 8});
  const PackedWeight w = packed_weight(empty(DType::kUint8, {packed_bytes(stack, options)}).data, stack, options);
  const auto expect = [](std::string_view cause, const auto& call) {
    const std::string message = error_of(call);
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  };
  expect("give the QuantizedTensor", [&] { packed_bytes({4, 8}, format); });
  expect("but q has float16 scales, zero points and no order of columns", [&] { pack(q, w, 1); });
  elements<int32_t>(options.columns.value_or(TensorSpan{}))[5] = -1;
  expect("columns must name each of 0 to 7 once, but has -1 at index 5", [&] { pack(q, w, 1, options); });
  q.zero_point.reset();
  expect("but q has float16 scales, no zero points", [&] { pack(q, w, 1, shuffled(8)); });
  EXPECT_TRUE(std::ranges::all_of(elements<uint8_t>(w.buffer), [](uint8_t byte) { return byte == 0x55; }));
}

}  // namespace
}  // namespace falchion
