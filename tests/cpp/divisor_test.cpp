#include "common/gemm/divisor.hpp"

#include <gtest/gtest.h>

#include <random>

namespace falchion::detail {
namespace {

TEST(Divisor, AgreesWithDivision) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  const auto any = [&] { return uint32_t(random() >> random() % 32); };
  std::vector<uint32_t> values = {~0U, 1U << 31, (1U << 31) + 1};
  for (uint32_t value = 1; value <= 600; ++value) values.insert(values.end(), {value, any() | 1});
  for (const uint32_t value : values) {
    const Divisor divisor = Divisor::of(value);
    const uint32_t last_multiple = ~0U / value * value;
    for (const uint32_t dividend : {0U, value - 1, value, last_multiple - 1, last_multiple, ~0U, any(), any()}) {
      ASSERT_EQ(dividend / divisor, dividend / value) << dividend << " by " << value;
      ASSERT_EQ(dividend % divisor, dividend % value) << dividend << " by " << value;
    }
  }
}

}  // namespace
}  // namespace falchion::detail
