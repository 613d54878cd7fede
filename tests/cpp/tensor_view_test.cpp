#include <gtest/gtest.h>

#include <iomanip>
#include <sstream>
#include <utility>

#include "error_of.hpp"
#include "falchion/falchion.hpp"

namespace falchion {
namespace {

using layout::RowMajor;

/// Each element is 100 times its row plus its column.
template <class Layout>
HostTensor<int, Layout> numbered(int rows, int columns) {
  HostTensor<int, Layout> tensor({rows, columns});
  for (int i = 0; i < rows * columns; ++i) tensor.at({i / columns, i % columns}) = i / columns * 100 + i % columns;
  return tensor;
}

template <class View>
std::string text_of(const View& view, int width = 0) {
  std::ostringstream text;
  text << std::setw(width) << view;
  return text.str();
}

template <class Layout>
class ViewIn : public testing::Test {};
using Layouts = testing::Types<RowMajor, layout::ColumnMajor, layout::RowMajorInterleaved<4>,
                               layout::ColumnMajorInterleaved<4>, layout::ScaleSwizzle>;
TYPED_TEST_SUITE(ViewIn, Layouts);

TYPED_TEST(ViewIn, SubviewsStartAnywhereAndNest) {
  const auto tensor = numbered<TypeParam>(40, 9);
  const auto part = tensor.host_view().subview({20, 6}, {29, 1}).subview({2, 3}, {2, 2});
  EXPECT_EQ(text_of(part), "3103, 3104, 3105,\n3203, 3204, 3205");
  EXPECT_EQ(*part.data(), 3103);
}

TEST(TensorView, SubviewsAreClippedToTheirParent) {
  auto tensor = numbered<RowMajor>(4, 5);
  const auto view = tensor.host_view();
  EXPECT_EQ(view.subview({9, 9}, {3, 3}).extent(), MatrixCoord(1, 2));
  EXPECT_EQ(text_of(view.subview({2, 3}, {-1, -1})), "0, 1");
  EXPECT_EQ(view.subview({2, 2}, {7, 0}).size(), 0);
  EXPECT_TRUE(view.contains({3, 4}));
  EXPECT_FALSE(view.contains({4, 0}) || view.contains({0, 5}) || view.contains({-1, 0}));

  view.subview({1, 1}, {2, 3})[{0, 0}] = -1;
  const TensorView<const int, RowMajor> read_only = view;
  EXPECT_EQ(read_only.at({2, 3}), -1);
}

TEST(TensorView, PrintsNumbersWhateverTheirType) {
  HostTensor<int8_t, RowMajor> bytes({1, 2});
  bytes.at({0, 1}) = 65;
  EXPECT_EQ(text_of(bytes.host_view(), 3), "  0,  65");
  HostTensor<BFloat16, RowMajor> halves({2, 1});
  halves.at({1, 0}) = BFloat16(1.5F);
  EXPECT_EQ(text_of(halves.host_view()), "0,\n1.5");
}

TEST(HostTensor, HoldsTwoFourBitElementsInAByte) {
  HostTensor<Float4E2M1FN, RowMajor> tensor({3, 3});
  const float values[] = {0.5F, 6, -1, 2, 3, -4, 1.5F, 0, -6};
  for (int i = 0; i < 9; ++i) tensor.host_data(i) = Float4E2M1FN(values[i]);
  EXPECT_EQ(tensor.host_data()[0].bits(), 0x71);
  EXPECT_EQ(tensor.host_data()[1].bits(), 0x4A);
  EXPECT_EQ(text_of(std::as_const(tensor).host_view().subview({2, 2}, {1, 0})), "2, 3,\n1.5, 0");

  // Row 1 starts in the middle of a byte.
  auto ref = tensor.host_ref().add_coord_offset({1, 0});
  ref.at({0, 0}) = ref.at({1, 2});
  EXPECT_EQ(float(ref.add_pointer_offset(-1).data(0)), -1);
  EXPECT_EQ(text_of(tensor.host_view()), "0.5, 6, -1,\n-6, 3, -4,\n1.5, 0, -6");
}

TEST(HostTensor, OwnsItsElements) {
  auto first = numbered<RowMajor>(2, 2);
  const auto second = first;
  first.reset({3, 1}, RowMajor(4));
  EXPECT_EQ(first.capacity(), 12);
  EXPECT_EQ(text_of(first.host_view()), "0,\n0,\n0");
  EXPECT_EQ(text_of(second.host_view()), "0, 1,\n100, 101");
}

TEST(HostTensor, RefusesWhatWouldLeaveItsMemory) {
  using Tensor = HostTensor<int, RowMajor>;
  EXPECT_EQ(error_of([] { Tensor({2, 3}).at({2, 0}); }), "HostTensor: (2, 0) is outside the extent (2, 3)");
  EXPECT_EQ(error_of([] { return Tensor({2, 3}, 2); }), "HostTensor: a stride of 2 is too small for the extent (2, 3)");
  EXPECT_EQ(error_of([] { return Tensor({-2, 3}); }), "HostTensor: there is a negative size in the extent (-2, 3)");
  EXPECT_EQ(error_of([] { return Tensor({1 << 30, 1 << 30}); }),
            "HostTensor: there are more than 2^48 elements in the extent (1073741824, 1073741824)");
}

}  // namespace
}  // namespace falchion
