// The headers and names that the manual of 0.1.0 shows and no other test spells out.
#include <gtest/gtest.h>

#include <falchion/error.hpp>
#include <falchion/operations.hpp>

namespace {

namespace fc = falchion;

fc::TensorSpan floats(const float* values, const fc::Dims& shape) {
  return fc::TensorSpan::contiguous(values, fc::DType::kFloat32, shape);
}

TEST(Promises, OptionsHavePythonsKeywords) {
  const float x[] = {1, -3};
  const float bias = 4;
  float y = 0;
  const fc::LinearOptions options{.bias = floats(&bias, {1}),
                                  .activation = fc::Activation::kRelu,
                                  .precision = fc::Precision::kExact,
                                  .batch_invariant = true};
  fc::linear(floats(x, {1, 2}), floats(x, {1, 2}), floats(&y, {1, 1}), options);
  EXPECT_EQ(y, 14);

  for (const auto& [rounding, expected] : {std::pair(fc::Rounding::kFloor, 127), std::pair(fc::Rounding::kUp, 128)}) {
    const float block[32] = {7};  // it clips under the OCP rule, and otherwise takes the next scale
    uint8_t codes[16] = {};
    uint8_t scale = 0;
    const fc::QuantizedTensor q{fc::TensorSpan::contiguous(codes, fc::DType::kUint8, {1, 16}),
                                fc::TensorSpan::contiguous(&scale, fc::DType::kUint8, {1, 1}), fc::Format::kMxfp4};
    fc::quantize(floats(block, {1, 32}), q, fc::QuantizeOptions{.rounding = rounding});
    EXPECT_EQ(scale, expected);
  }
}

TEST(Promises, AnErrorHasItsKind) {
  float x[2] = {};
  const auto kind_of = [&](const fc::TensorSpan& in, const fc::TensorSpan& out) -> std::optional<fc::Error::Kind> {
    try {
      fc::rms_norm(in, out);
    } catch (const fc::Error& error) {
      return error.kind();
    }
    return std::nullopt;
  };
  const fc::TensorSpan integers = fc::TensorSpan::contiguous(x, fc::DType::kInt32, {2});
  const fc::TensorSpan on_no_gpu = fc::TensorSpan::contiguous(x, fc::DType::kFloat32, {2}, fc::Device::cuda(1000));
  EXPECT_EQ(kind_of(floats(x, {2}), floats(x, {1})), fc::Error::Kind::kValue);
  EXPECT_EQ(kind_of(integers, integers), fc::Error::Kind::kType);
  EXPECT_EQ(kind_of(on_no_gpu, on_no_gpu), fc::Error::Kind::kRuntime);
}

}  // namespace
