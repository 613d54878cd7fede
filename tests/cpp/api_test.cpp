// Rules that only a C++ caller can break, since Python allocates and labels these buffers itself.
#include <gtest/gtest.h>

#include <falchion/falchion.hpp>
#include <vector>

#include "api/registry.hpp"
#include "core/linear.hpp"
#include "error_of.hpp"

namespace falchion {
namespace {

TensorSpan bytes_of(std::vector<uint8_t>& bytes, const Dims& shape) {
  return TensorSpan::contiguous(bytes.data(), DType::kUint8, shape);
}

/// An MXFP4 layer of ones, 64 by 128.
struct Layer : testing::Test {
  std::vector<uint8_t> codes = std::vector<uint8_t>(4096, 0x22);
  std::vector<uint8_t> scales = std::vector<uint8_t>(256, 127);
  QuantizedTensor q{bytes_of(codes, {64, 64}), bytes_of(scales, {64, 4}), Format::kMxfp4};
  int64_t size = packed_bytes(q.shape(), q.format);
  std::vector<uint8_t> buffer = std::vector<uint8_t>(size + 16);
  PackedWeight w = pack(q, bytes_of(buffer, {size}));
  std::vector<Float16> input = std::vector(128, Float16(1.0F));
  std::vector<float> result = std::vector(64, -1.0F);
  TensorSpan x = TensorSpan::contiguous(input.data(), DType::kFloat16, {128});
  TensorSpan out = TensorSpan::contiguous(result.data(), DType::kFloat32, {64});

  std::string linear_error() {
    const std::string message = error_of([&] { linear(x, w, out); });
    EXPECT_EQ(result, std::vector(64, -1.0F));
    return message;
  }
};

TEST_F(Layer, Runs) {
  EXPECT_EQ(linear_workspace_bytes(x, w, out), 0);
  linear(x, w, out);
  EXPECT_EQ(result, std::vector(64, 128.0F));
}

TEST_F(Layer, RefusesAnotherLayoutVersion) {
  w.layout_version = 1;
  EXPECT_EQ(linear_error(),
            "linear: w is in packed layout 1 but this release reads layout 2; pack the quantized tensor again");
}

TEST_F(Layer, RefusesUnpackedBytesAsPacked) {
  w.buffer = q.data;
  EXPECT_EQ(linear_error(),
            "linear: the packed layout of an mxfp4 weight of shape (64, 128) is a buffer of shape (4480,), "
            "but this one has shape (64, 64)");
}

TEST_F(Layer, RefusesMissingData) {
  x.data = nullptr;
  EXPECT_EQ(linear_error(), "linear: x has shape (128,) but no data");
}

TEST_F(Layer, RefusesAnotherDevice) {
  out.device = Device::cuda(1);
  EXPECT_EQ(linear_error(), "linear: out is on cuda:1 but x is on cpu");
}

TEST_F(Layer, RefusesStridesOfAnotherRank) {
  x.strides = {1, 1};
  EXPECT_EQ(linear_error(), "linear: x has shape (128,) but strides (1, 1)");
}

TEST_F(Layer, RefusesAMisalignedPackedBuffer) {
  const auto misaligned = TensorSpan::contiguous(buffer.data() + 1, DType::kUint8, {size});
  EXPECT_TRUE(
      error_of([&] { pack(q, misaligned); }).starts_with("pack: a packed buffer must start on a multiple of 16"));
}

TEST_F(Layer, AWorkspaceIsSizedWithNoGpu) {
  x.device = out.device = q.data.device = q.scale.device = Device::cuda();
  const detail::GemmProblem problem = detail::linear_problem(x, q, out, {});
  const detail::Dispatch dispatch(detail::Check("linear"), problem, out.device);
  EXPECT_EQ(dispatch.workspace_bytes(dispatch.ranked(90).front()), 4864);
}

TEST(Dims, HasLimits) {
  EXPECT_EQ(error_of([] { Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}); }), "tensor: the limit is 8 dimensions, but there are 9");
  EXPECT_EQ(error_of([] { return Dims({1LL << 32, 1LL << 31}).product(); }),
            "tensor: shape (4294967296, 2147483648) has 2^63 elements or more");
}

static_assert(float(Float8E4M3FN::largest()) == 448 && float(Float4E2M1FN::largest()) == 6);
static_assert(Float8E4M3FN::saturate(1e9F).bits() == 0x7E && Float8E4M3FN(465.0F).bits() == 0x7F);

}  // namespace
}  // namespace falchion
