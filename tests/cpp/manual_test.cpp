// The C++ blocks of docs/cpp.md, each with the variables that it takes for granted.
#include <gtest/gtest.h>

#include <deque>
#include <falchion/falchion.hpp>
#include <iostream>
#include <vector>

namespace {

#include "manual/count.inc"
static_assert(kBlocks == 4, "each block of the manual needs a test here");

TEST(Manual, PacksEachExpertAsItArrives) {
  using falchion::DType;
  using falchion::TensorSpan;
  const int64_t experts = 2;
  const int64_t n = 1;
  const int64_t k = 2;
  const falchion::Device device = falchion::Device::cpu();
  falchion::Stream stream = nullptr;
  std::deque<std::vector<uint8_t>> memory;
  const auto allocate = [&](int64_t size) { return memory.emplace_back(size).data(); };
  const uint8_t codes = 0x42;  // 1, then 2
  const uint8_t one = 0x38;
  float global_scale = 0;
  const auto upload = [&](int64_t expert) {
    global_scale = float(10 + expert);
    return falchion::QuantizedTensor{TensorSpan::contiguous(&codes, DType::kUint8, {1, 1}),
                                     TensorSpan::contiguous(&one, DType::kUint8, {1, 1}), falchion::Format::kNvfp4,
                                     TensorSpan::contiguous(&global_scale, DType::kFloat32, {})};
  };

#include "manual/0.inc"

  const float x[] = {1, 1, 1, 1};
  const int32_t ends[] = {1, 2};
  std::vector<float> y(2);
  falchion::grouped_linear(TensorSpan::contiguous(x, DType::kFloat32, {2, 2}), w,
                           TensorSpan::contiguous(ends, DType::kInt32, {2}),
                           TensorSpan::contiguous(y.data(), DType::kFloat32, {2, 1}));
  EXPECT_EQ(y, (std::vector<float>{30, 33}));
}

TEST(Manual, PlansBeforeTheFirstRequest) {
  const falchion::Device device = falchion::Device::cpu();
  const std::filesystem::path folder = testing::TempDir();

#include "manual/2.inc"

  EXPECT_EQ(bytes, 0);
  EXPECT_EQ(falchion::cache_folder(), folder);
  falchion::set_cache_folder({});
}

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

#include "manual/1.inc"

  EXPECT_NEAR(result, 7 * (7 + 1) + 1, 1e-3);  // the sigmoid is all but 1
}

TEST(Manual, PrintsAView) {
  testing::internal::CaptureStdout();

#include "manual/3.inc"

  EXPECT_EQ(testing::internal::GetCapturedStdout(), "0, 1.5,\n0, 0");
}

TEST(Manual, ATensorRefIsAPointerAndALayout) {
  const float values[] = {0, 1, 2, 3, 4, 5};
  const falchion::TensorRef<const float, falchion::layout::ColumnMajor> ref(values, falchion::layout::ColumnMajor(2));
  EXPECT_EQ(ref.at({1, 2}), 5);
}

}  // namespace
