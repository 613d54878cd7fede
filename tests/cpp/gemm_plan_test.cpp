#include "cuda/ops/gemm_plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace falchion::detail::cuda {
namespace {

GemmShape shape_of(int64_t m, int64_t n, int64_t k, Format format = Format::kNvfp4) {
  return {m, n, k, format, DType::kBFloat16, DType::kBFloat16, n % 8 == 0};
}

TEST(GemmPlan, EveryPlanOfAnyShapeFitsTheMachine) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  const auto size = [&](double bits) { return int64_t(std::exp2(std::uniform_real_distribution(0.0, bits)(random))); };
  for (int trial = 0; trial < 3000; ++trial) {
    const GemmShape shape = shape_of(size(20), size(20), 32 * size(12), kFormats[trial % 3]);
    const std::vector<GemmPlan> plans = rank_plans(shape, kH100);
    for (const GemmTile& tile : gemm_tiles()) {
      ASSERT_TRUE(std::ranges::any_of(plans, [&](const GemmPlan& plan) { return plan.config.tile == tile; }));
    }
    for (const GemmPlan& plan : plans) {
      const GemmTile& tile = plan.config.tile;
      const int64_t tiles = ceil_div(shape.m, tile.tokens) * ceil_div(shape.n, tile.rows());
      ASSERT_LE(plan.resident * (plan.config.shared_bytes(plan.stages) + 1024), kH100.shared_bytes_per_sm);
      ASSERT_TRUE(plan.split == 1 ? plan.ctas <= tiles : plan.ctas == tiles * plan.split);
      ASSERT_LE(2 * plan.split, (PackedLayout{shape.format, shape.n, shape.k}.steps()));
      ASSERT_TRUE(plan.config.store != GemmStore::kStaged || shape.tma_out);
      ASSERT_TRUE(std::isfinite(plan.microseconds) && plan.microseconds >= plans.front().microseconds);
    }
  }
}

TEST(GemmPlan, FewTilesSplitKAndManyDoNot) {
  EXPECT_GT(rank_plans(shape_of(1, 4096, 4096), kH100).front().split, 1);
  const GemmPlan large = rank_plans(shape_of(4096, 4096, 4096), kH100).front();
  EXPECT_EQ(large.name(), "falchion_gemm_bfloat16_nvfp4_256x128_staged split=1 resident=1 stages=4");
}

// Asking setmaxnreg for more than the CTA was launched with hangs, and no compiler warns of it.
TEST(GemmTile, MovedRegistersStayWithinThePool) {
  for (const GemmTile& tile : gemm_tiles()) {
    if (!tile.moves_registers()) continue;
    const int wanted = tile.consumers() * tile.consumer_registers() + 128 * GemmTile::kProducerRegisters;
    EXPECT_LE(wanted, 65536 / tile.resident / tile.threads() / 8 * 8 * tile.threads());
  }
}

}  // namespace
}  // namespace falchion::detail::cuda
