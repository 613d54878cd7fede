// The C++ entry points of the norms, on values whose results are known exactly.
#include <gtest/gtest.h>

#include <falchion/falchion.hpp>
#include <vector>

#include "error_of.hpp"

namespace falchion {
namespace {

TensorSpan span_of(std::vector<float>& values) {
  return TensorSpan::contiguous(values.data(), DType::kFloat32, {int64_t(values.size())});
}

/// x + residual is (2, -2, 2, -2), whose root mean square is 2.
struct Norm : testing::Test {
  std::vector<float> x = {1, -3, 2, 0};
  std::vector<float> residual = {1, 1, 0, -2};
  std::vector<float> weight = {1, 2, 3, 4};
  std::vector<float> total = std::vector<float>(4);
  std::vector<float> out = std::vector<float>(4);
  RmsNormOptions options{.weight = span_of(weight), .eps = 0};
};

TEST_F(Norm, AddsTheResidual) {
  add_rms_norm(span_of(x), span_of(residual), span_of(out), span_of(total), options);
  EXPECT_EQ(total, (std::vector<float>{2, -2, 2, -2}));
  EXPECT_EQ(out, (std::vector<float>{1, -2, 3, -4}));
}

TEST_F(Norm, ResultsMayReplaceTheInputs) {
  add_rms_norm(span_of(x), span_of(residual), span_of(x), span_of(residual), options);
  EXPECT_EQ(residual, (std::vector<float>{2, -2, 2, -2}));
  EXPECT_EQ(x, (std::vector<float>{1, -2, 3, -4}));
}

TEST_F(Norm, QuantizesItsResult) {
  std::vector<uint8_t> codes(2);
  uint8_t scale = 0;
  const QuantizedTensor q{TensorSpan::contiguous(codes.data(), DType::kUint8, {2}),
                          TensorSpan::contiguous(&scale, DType::kUint8, {1}), Format::kMxfp4};
  add_rms_norm(span_of(x), span_of(residual), q, span_of(total), options);
  EXPECT_EQ(scale, 127);
  EXPECT_EQ(codes, (std::vector<uint8_t>{0xC2, 0xE5}));
}

TEST_F(Norm, HasGradients) {
  total = {2, -2, 2, -2};
  std::vector<float> d_out = {4, 0, 0, 0};
  std::vector<float> d_total = {10, 20, 30, 40};
  std::vector<float> d_x(4);
  std::vector<float> d_weight(4);
  const NormGradients gradients{.x = span_of(d_x), .weight = span_of(d_weight)};
  EXPECT_EQ(rms_norm_backward_workspace_bytes(span_of(total)), 0);

  rms_norm_backward(span_of(total), span_of(d_out), gradients, options);
  EXPECT_EQ(d_x, (std::vector<float>{1.5, 0.5, -0.5, 0.5}));
  EXPECT_EQ(d_weight, (std::vector<float>{4, 0, 0, 0}));

  add_rms_norm_backward(span_of(total), span_of(d_out), span_of(d_total), gradients, options);
  EXPECT_EQ(d_x, (std::vector<float>{11.5, 20.5, 29.5, 40.5}));
}

TEST_F(Norm, RefusesResultsThatShareMemory) {
  const std::string message =
      error_of([&] { add_rms_norm(span_of(x), span_of(residual), span_of(out), span_of(out), options); });
  EXPECT_TRUE(message.starts_with("add_rms_norm: ")) << message;
  EXPECT_EQ(out, std::vector<float>(4));
}

}  // namespace
}  // namespace falchion
