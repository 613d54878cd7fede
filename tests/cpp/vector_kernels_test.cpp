// Each instruction set that this machine has, against the plain loops.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <falchion/falchion.hpp>
#include <random>
#include <vector>

#include "core/formats.hpp"

extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int);

namespace falchion {
namespace {

using Floats = std::vector<float>;
using detail::bits_of;

constexpr int64_t kPlainLoops = HWY_STATIC_TARGET;
constexpr DType kTokenTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

std::vector<uint8_t> stored_as(DType dtype, const Floats& values) {
  std::vector<uint8_t> bytes(values.size() * bytes_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = dtype == DType::kFloat32   ? bits_of(values[i])
                          : dtype == DType::kFloat16 ? Float16(values[i]).bits()
                                                     : BFloat16(values[i]).bits();
    std::memcpy(&bytes[i * bytes_of(dtype)], &bits, bytes_of(dtype));
  }
  return bytes;
}

bool same_bits(const Floats& a, const Floats& b) { return std::ranges::equal(a, b, {}, bits_of, bits_of); }

/// The same numbers, with NaN in the same places.
bool same_values(const Floats& a, const Floats& b) {
  return std::ranges::equal(a, b, [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

struct Kind {
  Format format;
  DType scale;
  bool has_zero_points = false;
};

std::ostream& operator<<(std::ostream& stream, const Kind& kind) {
  return stream << info_of(kind.format).name << " under " << kind.scale << (kind.has_zero_points ? " and zeros" : "");
}

/// Every format. The integer ones take turns with the types of scale, with and without zero points.
std::vector<Kind> kinds() {
  std::vector<Kind> all;
  for (int turn = 0; const Format format : detail::kFormats) {
    const FormatInfo info = info_of(format);
    all.push_back({format, info.is_integer() ? kTokenTypes[turn++ % 3] : info.scale});
    if (info.is_integer()) all.push_back({format, kTokenTypes[turn % 3], true});
  }
  return all;
}

/// Any finite codes, under scales of everyday sizes and both signs.
struct Weight {
  Kind kind;
  int64_t rows;
  int64_t columns;
  QuantizedShapes shapes = quantized_shapes({rows, columns}, kind.format);
  std::vector<uint8_t> codes = std::vector<uint8_t>(shapes.data.product());
  std::vector<uint8_t> scales = std::vector<uint8_t>(shapes.scale.product());
  std::vector<uint8_t> zero_points = scales;

  Weight(Kind given, int64_t n, int64_t k, std::mt19937& random) : kind(given), rows(n), columns(k) {
    const FormatInfo info = info_of(kind.format);
    const int finite = info.element == DType::kFloat8E4M3FN ? 0x7F : info.element == DType::kFloat8E5M2 ? 0x7C : 0x80;
    const auto signed_byte = [&](int magnitudes) { return uint8_t(random() % magnitudes | random() % 2 << 7); };
    for (uint8_t& code : codes) code = signed_byte(finite);
    for (uint8_t& zero : zero_points) zero = uint8_t(random() % (info.largest_code() + 2));
    for (uint8_t& scale : scales) scale = info.is_mx() ? uint8_t(120 + random() % 10) : signed_byte(0x7F);
    if (bytes_of(kind.scale) == 1) return;
    Floats wide(scales.size());
    for (float& scale : wide)
      scale = std::uniform_real_distribution(0.001F, 0.1F)(random) * (random() % 2 ? 1.F : -1.F);
    scales = stored_as(kind.scale, wide);
  }

  /// Of the block at `index` among the scales. E4M3 has no such range, and keeps its own.
  void set_scale(int64_t index, int exponent) {
    if (info_of(kind.format).is_mx()) scales[index] = uint8_t(127 + exponent);
    if (bytes_of(kind.scale) == 1) return;
    const float value = exponent > 127 ? NAN : std::ldexp(1.F, exponent);
    std::ranges::copy(stored_as(kind.scale, {value}), &scales[index * bytes_of(kind.scale)]);
  }

  /// x @ w.T in FP32, with the kernels of one of Highway's targets.
  [[nodiscard]] Floats times(const Floats& x, DType dtype, int64_t target, const LinearOptions& options = {}) const {
    QuantizedTensor q{TensorSpan::contiguous(codes.data(), DType::kUint8, shapes.data),
                      TensorSpan::contiguous(scales.data(), kind.scale, shapes.scale), kind.format};
    if (kind.has_zero_points) q.zero_point = TensorSpan::contiguous(zero_points.data(), DType::kUint8, shapes.scale);
    std::vector<uint8_t> buffer(packed_bytes(q));
    const PackedWeight w = pack(q, TensorSpan::contiguous(buffer.data(), DType::kUint8, {std::ssize(buffer)}));

    const int64_t m = std::ssize(x) / columns;
    const std::vector<uint8_t> tokens = stored_as(dtype, x);
    Floats y(m * rows);
    hwy::SetSupportedTargetsForTest(target);
    linear(TensorSpan::contiguous(tokens.data(), dtype, {m, columns}), w,
           TensorSpan::contiguous(y.data(), DType::kFloat32, {m, rows}), options);
    hwy::SetSupportedTargetsForTest(0);
    return y;
  }
};

struct VectorKernels : testing::TestWithParam<int64_t> {
  std::mt19937 random{0};  // NOLINT(bugprone-random-generator-seed): tests repeat
  int threads = omp_get_max_threads();

  void SetUp() override {
    // Highway offers Zen 4's set only to AMD, but Sapphire Rapids has all of it.
    const int64_t enough = GetParam() == HWY_AVX3_ZEN4 ? HWY_AVX3_ZEN4 | HWY_AVX3_SPR : GetParam();
    if ((hwy::SupportedTargets() & enough) == 0) GTEST_SKIP() << "this CPU lacks " << hwy::TargetName(GetParam());
    omp_set_num_threads(1);
  }
  void TearDown() override { omp_set_num_threads(threads); }

  Floats normal(int64_t count) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return values;
  }

  /// Tokens that each pick one column, so that no order of adding can change a result. They go together, and then some
  /// go in ones and twos, which take other kernels.
  static void expect_same_weights(const Weight& w, DType dtype, float element = 1) {
    Floats x(w.columns * w.columns);
    for (int64_t i = 0; i < w.columns; ++i) x[i * w.columns + i] = element;
    const Floats expected = w.times(x, dtype, kPlainLoops);
    EXPECT_TRUE(same_values(w.times(x, dtype, GetParam()), expected)) << w.kind << " by " << dtype << " " << element;
    for (int64_t first = 0, count = 1; first + count <= w.columns; first += 23, count = 3 - count) {
      const auto part = [&](const Floats& all, int64_t width) {
        return Floats(all.begin() + first * width, all.begin() + (first + count) * width);
      };
      EXPECT_TRUE(same_values(w.times(part(x, w.columns), dtype, GetParam()), part(expected, w.rows)))
          << w.kind << " by " << dtype << " " << element << " in column " << first;
    }
  }
};

TEST_P(VectorKernels, DecodeEveryWeightExactly) {
  for (const Kind kind : kinds()) {
    const Weight w(kind, 70, 160, random);
    for (const DType dtype : kTokenTypes) expect_same_weights(w, dtype);
  }
}

TEST_P(VectorKernels, AgreeWithThePlainLoopsInAnyShape) {
  for (const Kind kind : kinds()) {
    bool any_other_bits = false;
    for (int turn = 0;
         const int m : {1, 2, 1, 2, 1, 2, 3, 4 + int(random() % 9), 13 + int(random() % 30), 33 + int(random() % 40)}) {
      const DType dtype = kTokenTypes[turn++ % 3];
      const Weight w(kind, 1 + int(random() % 140), 32 + int(random() % 20) * 32, random);
      const Floats x = normal(m * w.columns);
      const Floats y = w.times(x, dtype, GetParam());
      const Floats expected = w.times(x, dtype, kPlainLoops);
      const float peak = std::abs(std::ranges::max(expected, {}, detail::magnitude_bits));
      EXPECT_TRUE(std::ranges::equal(y, expected, [&](float a, float b) { return std::abs(a - b) <= 1e-5F * peak; }))
          << kind << " by " << dtype << ", " << m << " x " << w.rows << " x " << w.columns;
      any_other_bits |= !same_bits(y, expected);
    }
    // A later format may start out on the plain loops.
    EXPECT_TRUE(any_other_bits || kind.format > Format::kInt8Row) << kind << " seems to have no kernel";
  }
}

TEST_P(VectorKernels, AreExactAtTheEndsOfTheRange) {
  for (const Kind kind : kinds()) {
    const Weight ordinary(kind, 8, 32, random);
    for (const float element : {0x1p-130F, 0x1p-70F, 0x1p100F, INFINITY}) {
      expect_same_weights(ordinary, DType::kBFloat16, element);
    }
    // An exponent of 128 is NaN. The last group has the odd scale, and the first must not suffer.
    for (const int exponent : {-127, -32, -16, 7, 12, 32, 120, 128}) {
      Weight w(kind, 66, 32, random);
      w.set_scale(w.shapes.scale.product() - 1, exponent);
      expect_same_weights(w, DType::kBFloat16, exponent < 0 ? 0x1p-63F : 1);
      if (info_of(kind.format).is_integer()) expect_same_weights(w, DType::kFloat16);
    }
    Weight w = ordinary;
    w.codes[5] = 0x7F;
    w.codes[70] = 0xFC;
    expect_same_weights(w, DType::kBFloat16);
  }
}

TEST_P(VectorKernels, GiveTheSameBitsOnAnyThreadsAndOnRequestInAnyBatch) {
  for (const Format format : {Format::kNvfp4, Format::kFp8Block1x128, Format::kInt4Block1x128}) {
    const Weight w({format, info_of(format).scale}, 300, 512, random);
    Floats x = normal(14 * w.columns);
    x[3 * w.columns] = 0x1p60F;
    const Floats one(x.begin(), x.begin() + w.columns);
    omp_set_num_threads(1);
    const Floats together = w.times(x, DType::kBFloat16, GetParam(), {.batch_invariant = true});
    const Floats alone = w.times(one, DType::kBFloat16, GetParam());
    omp_set_num_threads(3);
    EXPECT_TRUE(same_bits(w.times(x, DType::kBFloat16, GetParam(), {.batch_invariant = true}), together));
    EXPECT_TRUE(same_bits(w.times(one, DType::kBFloat16, GetParam()), alone));
    EXPECT_TRUE(same_bits(w.times(one, DType::kBFloat16, GetParam(), {.batch_invariant = true}),
                          Floats(together.begin(), together.begin() + w.rows)));
  }
}

std::vector<int64_t> compiled_targets() {
  std::vector<int64_t> targets;
  for (int64_t left = HWY_TARGETS & ~kPlainLoops; left != 0; left &= left - 1) targets.push_back(left & -left);
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Cpu, VectorKernels, testing::ValuesIn(compiled_targets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(VectorKernels);

}  // namespace
}  // namespace falchion
