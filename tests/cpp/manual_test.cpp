// The C++ blocks of docs/cpp.md, each with the variables that it takes for granted.
#include <gtest/gtest.h>

#include <falchion/falchion.hpp>
#include <iostream>
#include <vector>

namespace {

#include "manual/count.inc"
static_assert(kBlocks == 2, "each block of the manual needs a test here");

TEST(Manual, RunsAMixtureOfExperts) {
  const auto floats = [](const float* values, const falchion::Dims& shape) {
    return falchion::TensorSpan::contiguous(values, falchion::DType::kFloat32, shape);
  };
  const float ones[] = {1, 1};
  const float token = 7;
  const int32_t expert = 0;
  float result = 0;
  const falchion::TensorSpan x = floats(&token, {1, 1});
  const falchion::TensorSpan gate_up = floats(ones, {1, 2, 1});
  const falchion::TensorSpan down = floats(ones, {1, 1, 1});
  const falchion::TensorSpan bias = floats(ones, {1});
  const falchion::TensorSpan ids = falchion::TensorSpan::contiguous(&expert, falchion::DType::kInt32, {1, 1});
  const falchion::TensorSpan weights = floats(ones, {1, 1});
  const falchion::TensorSpan out = floats(&result, {1, 1});
  falchion::Stream stream = nullptr;
  std::vector<uint8_t> memory;
  const auto allocate = [&](int64_t size) {
    memory.resize(size);
    return memory.data();
  };

#include "manual/0.inc"

  EXPECT_NEAR(result, 7 * (7 + 1) + 1, 1e-3);  // the sigmoid is all but 1
}

TEST(Manual, PrintsAView) {
  testing::internal::CaptureStdout();

#include "manual/1.inc"

  EXPECT_EQ(testing::internal::GetCapturedStdout(), "0, 1.5,\n0, 0");
}

TEST(Manual, ATensorRefIsAPointerAndALayout) {
  const float values[] = {0, 1, 2, 3, 4, 5};
  const falchion::TensorRef<const float, falchion::layout::ColumnMajor> ref(values, falchion::layout::ColumnMajor(2));
  EXPECT_EQ(ref.at({1, 2}), 5);
}

}  // namespace
