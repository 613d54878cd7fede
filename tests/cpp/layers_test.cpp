// The layers through the C++ API, on the CPU.
#include <gtest/gtest.h>

#include <falchion/falchion.hpp>
#include <vector>

#include "error_of.hpp"

namespace falchion {
namespace {

TensorSpan floats(const std::vector<float>& values, const Dims& shape) {
  return TensorSpan::contiguous(values.data(), DType::kFloat32, shape);
}

/// Three tokens of width 2, and two experts: the identity, and twice its negative.
struct Experts : testing::Test {
  std::vector<float> tokens = {1, 2, 3, 4, 5, 6};
  std::vector<float> matrices = {1, 0, 0, 1, -2, 0, 0, -2};
  std::vector<float> result = std::vector(6, 9.0F);
  TensorSpan x = floats(tokens, {3, 2});
  TensorSpan w = floats(matrices, {2, 2, 2});
  TensorSpan out = floats(result, {3, 2});
};

TEST_F(Experts, EachGroupHasItsMatrixAndBias) {
  const int32_t ends[] = {1, 2};
  const auto offsets = TensorSpan::contiguous(ends, DType::kInt32, {2});
  const std::vector<float> bias = {10, 20, 7, 7};
  EXPECT_EQ(grouped_linear_workspace_bytes(x, w, offsets, out), 0);
  grouped_linear(x, w, offsets, out, {.bias = floats(bias, {2, 2}), .activation = Activation::kRelu});
  EXPECT_EQ(result, (std::vector<float>{11, 22, 1, 0, 9, 9}));
}

TEST_F(Experts, OffsetsAreReadByARunAlone) {
  const int32_t ends[] = {2, 1};
  const auto offsets = TensorSpan::contiguous(ends, DType::kInt32, {2});
  EXPECT_EQ(grouped_linear_workspace_bytes(x, w, offsets, out), 0);
  EXPECT_EQ(error_of([&] { grouped_linear(x, w, offsets, out); }),
            "grouped_linear: offsets must not decrease or be negative, but offsets[1] is 1 after 2");
  EXPECT_EQ(result, std::vector(6, 9.0F));
}

TEST_F(Experts, AreMixed) {
  const int64_t chosen[] = {1, 0, -1, -1, 1, 1};
  const std::vector<float> shares = {1, 0.5, 1, 1, 0.25, 0.25};
  const auto ids = TensorSpan::contiguous(chosen, DType::kInt64, {3, 2});
  const TensorSpan weights = floats(shares, {3, 2});
  const MoeOptions options{.activation = Activation::kNone};
  EXPECT_EQ(moe_workspace_bytes(x, w, w, ids, weights, out, options), 0);
  moe(x, w, w, ids, weights, out, options);
  EXPECT_EQ(result, (std::vector<float>{4.5, 9, 0, 0, 10, 12}));
  EXPECT_EQ(error_of([&] { moe(x, w, w, ids, weights, x, options); }),
            "moe: out is written to, but overlaps x in memory");
}

TEST_F(Experts, AResultMayBeQuantized) {
  std::vector<uint8_t> codes(6);
  std::vector<uint8_t> scales(3);
  const QuantizedTensor q{TensorSpan::contiguous(codes.data(), DType::kUint8, {3, 2}),
                          TensorSpan::contiguous(scales.data(), DType::kUint8, {3, 1}), Format::kMxfp8};
  const TensorSpan identity = floats(matrices, {2, 2});
  EXPECT_EQ(linear_workspace_bytes(x, identity, q), 0);
  linear(x, identity, q);
  dequantize(q, out);
  EXPECT_EQ(result, tokens);
}

TEST_F(Experts, RefusesAnActivationThatDoesNotExist) {
  EXPECT_EQ(error_of([&] { linear(x, floats(matrices, {2, 2}), out, {.activation = Activation(70)}); }),
            "linear: activation number 70 does not exist");
}

}  // namespace
}  // namespace falchion
