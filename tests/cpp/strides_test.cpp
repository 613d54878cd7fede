// The reasoning about strides, against listing every address.
#include "core/strides.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

namespace falchion::detail {
namespace {

class RandomViews : public testing::Test {
 protected:
  TensorSpan next() {
    const auto pick = [&](int low, int high) { return int64_t{std::uniform_int_distribution(low, high)(random_)}; };
    return {&memory_[500 + pick(-20, 20)],
            DType::kFloat16,
            {pick(1, 3), pick(1, 4), pick(1, 4)},
            {16 * pick(-2, 2), 4 * pick(-4, 4), pick(-2, 2)},
            Device::cpu()};
  }

  static std::vector<uint16_t*> addresses(const TensorSpan& t) {
    std::vector<uint16_t*> all;
    all.reserve(t.shape.product());
    for (int64_t i = 0; i < t.shape.product(); ++i) {
      all.push_back(static_cast<uint16_t*>(t.data) + i / t.shape[2] / t.shape[1] * t.strides[0] +
                    i / t.shape[2] % t.shape[1] * t.strides[1] + i % t.shape[2] * t.strides[2]);
    }
    return all;
  }

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  std::vector<uint16_t> memory_ = std::vector<uint16_t>(1000);
};

TEST_F(RandomViews, RowsVisitEveryElementInOrder) {
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorSpan tensor = next();
    const Rows rows = rows_of(tensor);
    std::vector<uint16_t*> visited;
    visited.reserve(rows.count * rows.width);
    for (int64_t i = 0; i < rows.count * rows.width; ++i) {
      visited.push_back(reinterpret_cast<uint16_t*>(rows.row(i / rows.width) + i % rows.width * rows.column_stride));
    }
    ASSERT_EQ(visited, addresses(tensor)) << tensor.shape << tensor.strides;
  }
}

TEST_F(RandomViews, NoOverlapGoesUnnoticed) {
  int cleared = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorSpan a = next();
    const TensorSpan b = next();
    const std::vector<uint16_t*> listed = addresses(a);
    const std::set<uint16_t*> distinct(listed.begin(), listed.end());
    ASSERT_TRUE(distinct.size() == listed.size() || may_overlap_itself(a));
    if (may_overlap(a, b)) continue;
    ++cleared;
    ASSERT_TRUE(std::ranges::none_of(addresses(b), [&](uint16_t* address) { return distinct.contains(address); }));
  }
  EXPECT_GT(cleared, 2000);
}

}  // namespace
}  // namespace falchion::detail
