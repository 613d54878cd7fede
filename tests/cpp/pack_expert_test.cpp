// Packing a stack one expert at a time.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <falchion/falchion.hpp>
#include <random>
#include <vector>

#include "core/formats.hpp"
#include "error_of.hpp"

namespace falchion {
namespace {

struct PackExpert : testing::Test {
  static constexpr int64_t kExperts = 3;
  std::deque<std::vector<uint8_t>> memory;
  std::mt19937 random{7};  // NOLINT(bugprone-random-generator-seed): a failure must repeat

  TensorSpan filled(DType dtype, const Dims& shape, uint8_t byte = 0x55) {
    return TensorSpan::contiguous(memory.emplace_back(shape.product() * bytes_of(dtype), byte).data(), dtype, shape);
  }

  TensorSpan normal(const Dims& shape, float spread = 1) {
    const TensorSpan tensor = filled(DType::kFloat32, shape);
    std::normal_distribution<float> values(0, spread);
    std::generate_n(static_cast<float*>(tensor.data), shape.product(), [&] { return values(random); });
    return tensor;
  }

  QuantizedTensor quantized(Format format, const Dims& shape, float spread = 1) {
    const QuantizedShapes shapes = quantized_shapes(shape, format);
    QuantizedTensor q{filled(DType::kUint8, shapes.data), filled(info_of(format).scale, shapes.scale), format};
    if (info_of(format).has_global_scale) q.global_scale = filled(DType::kFloat32, {});
    quantize(normal(shape, spread), q);
    return q;
  }

  PackedWeight stack(Format format, int64_t n, int64_t k, const std::optional<Dims>& scales, uint8_t byte = 0x55) {
    const Dims shape{kExperts, n, k};
    return packed_weight(filled(DType::kUint8, {packed_bytes(shape, format)}, byte).data, shape, format, Device::cpu(),
                         scales ? std::optional(filled(DType::kFloat32, *scales)) : std::nullopt);
  }

  static std::vector<uint8_t> bytes_in(const TensorSpan& tensor) {
    const auto* const start = static_cast<const uint8_t*>(tensor.data);
    return {start, start + tensor.shape.product() * bytes_of(tensor.dtype)};
  }
};

TEST_F(PackExpert, InAnyOrderGivesEachExpertItsOwnProduct) {
  for (const Format format : detail::kFloatFormats) {
    for (int trial = 0; trial < 4; ++trial) {
      const auto n = int64_t(1 + random() % 140);
      const auto k = int64_t(2 + random() % 100 * 2);
      SCOPED_TRACE(testing::Message() << info_of(format).name << ' ' << n << 'x' << k);
      std::optional<Dims> scales;
      if (info_of(format).has_global_scale) scales = trial % 2 == 0 ? Dims{kExperts} : Dims{kExperts, n};
      const PackedWeight w = stack(format, n, k, scales);
      const PackedWeight other = stack(format, n, k, scales, 0xFF);

      const TensorSpan x = normal({kExperts, k});
      const TensorSpan expected = filled(DType::kFloat32, {kExperts, n});
      for (const int64_t expert : {2, 0, 1}) {
        const QuantizedTensor q = quantized(format, {n, k}, float(expert + 1));
        pack(q, w, expert);
        pack(q, other, expert);
        const auto row = [&](const TensorSpan& matrix) {
          const int64_t width = matrix.shape[1];
          return TensorSpan::contiguous(static_cast<float*>(matrix.data) + expert * width, matrix.dtype, {1, width});
        };
        linear(row(x), pack(q, filled(DType::kUint8, {packed_bytes(q.shape(), format)})), row(expected));
        if (q.global_scale) *static_cast<float*>(q.global_scale->data) = 0;  // it was copied
      }
      const int32_t ends[] = {1, 2, 3};
      const TensorSpan out = filled(DType::kFloat32, {kExperts, n});
      grouped_linear(x, w, TensorSpan::contiguous(ends, DType::kInt32, {kExperts}), out);
      EXPECT_EQ(bytes_in(out), bytes_in(expected));
      EXPECT_EQ(bytes_in(w.buffer), bytes_in(other.buffer)) << "some bytes were left as they were";
    }
  }
}

TEST_F(PackExpert, RefusesBeforeItWrites) {
  QuantizedTensor q = quantized(Format::kNvfp4, {4, 32});
  const auto refusal = [&](const PackedWeight& w, int64_t expert = 0) {
    const std::vector<uint8_t> before = bytes_in(w.buffer);
    const std::string message = error_of([&] { pack(q, w, expert); });
    EXPECT_EQ(bytes_in(w.buffer), before);
    return message;
  };
  const PackedWeight w = stack(Format::kNvfp4, 4, 32, Dims{kExperts});
  EXPECT_EQ(refusal(w, 3), "pack: out has 3 experts, so there is no expert 3");
  EXPECT_EQ(refusal(w, -1), "pack: out has 3 experts, so there is no expert -1");
  EXPECT_EQ(refusal(stack(Format::kMxfp4, 4, 32, {})), "pack: q is nvfp4 but out is mxfp4");
  EXPECT_EQ(refusal(stack(Format::kNvfp4, 5, 32, {})),
            "pack: q must have an expert's logical shape, (5, 32), but has (4, 32)");
  EXPECT_EQ(refusal(stack(Format::kNvfp4, 4, 32, {})),
            "pack: q has a global scale, so out needs one of shape (3,), but has none");
  EXPECT_EQ(refusal(stack(Format::kNvfp4, 4, 32, Dims{})),
            "pack: out needs a global scale of shape (3,) to hold q's, but has one of shape ()");
  EXPECT_EQ(refusal(pack(q, filled(DType::kUint8, {packed_bytes(q.shape(), q.format)}))),
            "pack: out must have shape (G, N, K) to take an expert, but has (4, 32)");
  q.global_scale = normal({4});
  EXPECT_EQ(refusal(w), "pack: out needs a global scale of shape (3, 4) to hold q's, but has one of shape (3,)");
}

}  // namespace
}  // namespace falchion
