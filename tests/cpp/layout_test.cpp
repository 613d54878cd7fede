#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "falchion/falchion.hpp"

namespace falchion::layout {
namespace {

static_assert(RowMajor(10)({2, 3}) == 23);
static_assert(ColumnMajor(10)({2, 3}) == 32);
static_assert(PitchLinear(10)({2, 3}) == 32);
static_assert(RowMajorInterleaved<4>(100)({6, 3}) == 100 + 3 * 4 + 2);
static_assert(ColumnMajorInterleaved<4>(100)({3, 6}) == 100 + 3 * 4 + 2);
static_assert(MatrixCoord(5, 7) - MatrixCoord(1, 2) + MatrixCoord(0, 1) == MatrixCoord(4, 6));
static_assert(!std::is_convertible_v<PitchLinearCoord, MatrixCoord>);
static_assert(!std::is_constructible_v<MatrixCoord, double, double>);

/// Every position has an offset of its own within the capacity, and inverse() finds it again.
template <class Layout>
void expect_one_to_one(const Layout& layout, const typename Layout::TensorCoord& extent) {
  std::set<int64_t> seen;
  for (int64_t i = 0; i < extent.product(); ++i) {
    const typename Layout::TensorCoord coord(i / extent[1], i % extent[1]);
    const int64_t offset = layout(coord);
    ASSERT_TRUE(offset >= 0 && offset < layout.capacity(extent) && seen.insert(offset).second) << coord;
    ASSERT_EQ(layout.inverse(offset), coord);
  }
}

template <class Layout>
class EveryLayout : public testing::Test {};
using Layouts = testing::Types<RowMajor, ColumnMajor, RowMajorInterleaved<4>, ColumnMajorInterleaved<3>, PitchLinear,
                               GeneralMatrix, ScaleSwizzle>;
TYPED_TEST_SUITE(EveryLayout, Layouts);

TYPED_TEST(EveryLayout, IsOneToOneWhenPackedAndWhenPadded) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  for (int trial = 0; trial < 20; ++trial) {
    const typename TypeParam::TensorCoord extent(1 + random() % 300, 1 + random() % 13);
    TypeParam layout = TypeParam::packed(extent);
    expect_one_to_one(layout, extent);
    layout.stride(0) += int(random() % 9);
    expect_one_to_one(layout, extent);
  }
}

TYPED_TEST(EveryLayout, ReachesPast32Bits) {
  const typename TypeParam::TensorCoord extent(3 << 20, 3 << 20);
  const typename TypeParam::TensorCoord last(extent[0] - 1, extent[1] - 1);
  const TypeParam layout = TypeParam::packed(extent);
  EXPECT_EQ(layout.capacity(extent), int64_t{9} << 40);
  EXPECT_EQ(layout(last), (int64_t{9} << 40) - 1);
  EXPECT_EQ(layout.inverse(layout(last)), last);
}

TEST(Layout, StridesAndCapacities) {
  EXPECT_EQ(RowMajor::packed({5, 7}).stride()[0], 7);
  EXPECT_EQ(ColumnMajor::packed({5, 7}).stride()[0], 5);
  EXPECT_EQ(RowMajor(9).capacity({5, 7}), 45);
  EXPECT_EQ(ColumnMajor(9).capacity({5, 7}), 63);
  EXPECT_EQ(RowMajorInterleaved<4>::packed({5, 7}).capacity({5, 7}), 8 * 7);
}

TEST(GeneralMatrix, IsEachOfTheFixedLayouts) {
  const MatrixCoord extent(10, 7);
  const auto expect_same = [&](const auto& fixed, Matrix order, int interleave) {
    const GeneralMatrix general = GeneralMatrix::packed(extent, order, interleave);
    EXPECT_EQ(general.stride(), Coord<2>(fixed.stride(0), interleave));
    EXPECT_EQ(general.capacity(extent), fixed.capacity(extent));
    for (int i = 0; i < 70; ++i) EXPECT_EQ(general({i / 7, i % 7}), fixed({i / 7, i % 7}));
    expect_one_to_one(general, extent);
  };
  expect_same(RowMajor::packed(extent), Matrix::kRowMajor, 1);
  expect_same(ColumnMajor::packed(extent), Matrix::kColumnMajor, 1);
  expect_same(RowMajorInterleaved<4>::packed(extent), Matrix::kRowMajor, 4);
  expect_same(ColumnMajorInterleaved<4>::packed(extent), Matrix::kColumnMajor, 4);
}

TEST(ScaleSwizzle, FindsTheScalesThatQuantizeWrites) {
  const MatrixCoord extent(200, 5);
  HostTensor<float, RowMajor> x({extent.row(), 32 * extent.column()});
  const auto exponent = [](int64_t row, int64_t block) { return int((row * 5 + block) % 97); };
  for (int i = 0; i < 1000; ++i) x.at({i / 5, i % 5 * 32}) = std::ldexp(4.0F, exponent(i / 5, i % 5));

  HostTensor<Float4E2M1FN, RowMajor> codes(x.extent());
  HostTensor<Float8E8M0FNU, ScaleSwizzle> scales(extent);
  EXPECT_EQ(scales.capacity(), 256 * 8);
  quantize(TensorSpan::contiguous(x.host_data(), DType::kFloat32, {200, 160}),
           {.data = TensorSpan::contiguous(codes.host_data(), DType::kFloat4E2M1FNx2, {200, 80}),
            .scale = TensorSpan::contiguous(scales.host_data(), DType::kFloat8E8M0FNU, {scales.capacity()}),
            .format = Format::kMxfp4,
            .swizzled = true});
  for (int i = 0; i < 1000; ++i) {
    ASSERT_EQ(scales.at({i / 5, i % 5}).bits(), 127 + exponent(i / 5, i % 5));
    ASSERT_EQ(float(codes.at({i / 5, i % 5 * 32})), 4);
  }
}

}  // namespace
}  // namespace falchion::layout
