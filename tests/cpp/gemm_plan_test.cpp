#include "cuda/ops/gemm/sm90/plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace falchion::detail::cuda {
namespace {

constexpr GemmSide kBf16{Feed::kTile, DType::kBFloat16, {}, StageScales::kNone};
constexpr GemmSide kDown{Feed::kTransposed, DType::kBFloat16, {}, StageScales::kNone};
constexpr GemmSide kFp8{Feed::kTile, DType::kFloat8E4M3FN, {}, StageScales::kEach};
constexpr GemmSide kSquares{Feed::kTile, DType::kFloat8E4M3FN, {}, StageScales::kShared};
constexpr GemmSide kScaledBf16{Feed::kTile, DType::kBFloat16, {}, StageScales::kEach};

constexpr GemmSide packed(Format format) {
  return {Feed::kPacked, info_of(format).element, format, StageScales::kNone};
}

constexpr std::pair<GemmSide, GemmSide> kPairs[] = {
    {kBf16, packed(Format::kNvfp4)},
    {kBf16, packed(Format::kMxfp8)},
    {kBf16, kBf16},
    {kDown, kDown},
    {kFp8, packed(Format::kMxfp4)},
    {kFp8, packed(Format::kMxfp8)},
    {kFp8, kSquares},
    {kSquares, kFp8},
    {kScaledBf16, packed(Format::kNvfp4)},
    {kBf16, kSquares},
    {kScaledBf16, kBf16},
};

GemmShape shape_of(int64_t m, int64_t n, int64_t k, std::pair<GemmSide, GemmSide> pair = kPairs[0]) {
  return {
      .m = m, .n = n, .k = k, .x = pair.first, .w = pair.second, .out = DType::kBFloat16, .store = GemmStore::kStaged};
}

TEST(GemmPlan, EveryPlanOfAnyShapeFitsTheMachine) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  const auto size = [&](double bits) { return int64_t(std::exp2(std::uniform_real_distribution(0.0, bits)(random))); };
  for (int trial = 0; trial < 3000; ++trial) {
    GemmShape shape = shape_of(size(20), size(20), 32 * size(12), kPairs[trial % std::size(kPairs)]);
    shape.store = std::array{GemmStore::kStaged, GemmStore::kDirect, GemmStore::kProgram}[trial % 3];
    shape.groups = trial % 5 == 0 && shape.store != GemmStore::kProgram ? size(9) : 0;
    shape.batch_invariant = trial % 7 == 0;
    shape.may_stream = trial % 2 == 0;
    const std::vector<GemmPlan> plans = rank_plans(shape, kH100);
    for (const GemmTile& tile : gemm_tiles()) {
      const bool planned = std::ranges::any_of(plans, [&](const GemmPlan& plan) { return plan.config.tile == tile; });
      ASSERT_EQ(planned, config_for(shape, tile).has_value());
      ASSERT_TRUE(planned || tile.tokens() != 64 || tile.weight_rows() != 64);
    }
    for (const GemmPlan& plan : plans) {
      const auto [token_tiles, row_tiles] = tile_counts(shape, plan.config.tile, plan.multicast);
      ASSERT_LE(plan.resident * (plan.config.shared_bytes(plan.stages) + 1024), kH100.shared_bytes_per_sm);
      // Split-K has a cluster for every tile that the offsets can lead to.
      const int64_t most_token_tiles = lesser(token_tiles + shape.groups, shape.m);
      ASSERT_TRUE(plan.split == 1 || plan.ctas == most_token_tiles * row_tiles * plan.split);
      ASSERT_TRUE(shape.groups > 0 || plan.config.stream_k ||
                  plan.ctas <= token_tiles * row_tiles * plan.split * plan.multicast);
      ASSERT_TRUE(plan.ctas > 0 && plan.ctas % plan.multicast == 0);
      ASSERT_LE(plan.split, ceil_div(shape.k, kKBlockColumns));
      ASSERT_TRUE(plan.config.store != GemmStore::kStaged || shape.store == GemmStore::kStaged);
      ASSERT_TRUE(!shape.batch_invariant || (plan.split == 1 && !plan.config.tile.tokens_left));
      if (plan.config.stream_k) {
        // Every CTA has as many whole tiles as the others, and the shares cover the rest.
        const int64_t units = plan.ctas / plan.multicast;
        const int64_t streamed = (token_tiles * row_tiles - plan.whole_tiles) * ceil_div(shape.k, kKBlockColumns);
        ASSERT_TRUE(shape.may_stream && !shape.batch_invariant && shape.groups == 0);
        ASSERT_TRUE(plan.ctas <= kH100.multiprocessors && plan.whole_tiles % units == 0);
        ASSERT_TRUE(streamed > 0 && units * plan.share >= streamed && units * plan.share < int64_t{1} << 32);
      }
      ASSERT_TRUE(std::isfinite(plan.microseconds) && plan.microseconds >= plans.front().microseconds);

      // Asking setmaxnreg for more than the CTA was launched with hangs, and no compiler warns of it.
      const GemmRegisters registers = plan.config.registers();
      ASSERT_TRUE(registers.producer >= 24 && registers.consumer <= 256);
      const int consumers = plan.config.tile.consumers();
      ASSERT_LE(consumers * registers.consumer + (registers.threads - consumers) * registers.producer,
                65536 / registers.resident / registers.threads / 8 * 8 * registers.threads);
    }
  }
}

TEST(GemmPlan, UsesOnlyTheClustersThatTheMachineHas) {
  for (const int largest : {1, 2, 4}) {
    GemmMachine machine{8, kH100.shared_bytes_per_sm, {}};
    for (int resident = 1; resident <= GemmMachine::kMaxResident; ++resident) {
      for (int size = 1; size <= largest; ++size) machine.clusters[resident - 1][size - 1] = 8 * resident / size;
    }
    for (const int64_t m : {1, 300, 5000}) {
      GemmShape shape = shape_of(m, 576, 4096);
      shape.may_stream = true;
      const std::vector<GemmPlan> plans = rank_plans(shape, machine);
      ASSERT_FALSE(plans.empty());
      for (const GemmPlan& plan : plans) {
        ASSERT_LE(plan.split * plan.multicast, largest);
        ASSERT_TRUE(plan.ctas > 0 && plan.ctas <= 8 * plan.resident && std::isfinite(plan.microseconds));
      }
    }
  }
}

TEST(GemmPlan, FewTilesSplitKAndManyDoNot) {
  EXPECT_GT(rank_plans(shape_of(1, 4096, 4096), kH100).front().split, 1);
  const GemmPlan large = rank_plans(shape_of(4096, 4096, 4096), kH100).front();
  EXPECT_TRUE(large.name().starts_with("falchion_gemm_bfloat16_nvfp4_256x128_staged split=1"));
}

TEST(GemmPlan, StreamKEvensOutALastRoundThatIsHalfEmpty) {
  GemmShape shape = shape_of(256, 25600, 5120);
  EXPECT_FALSE(rank_plans(shape, kH100).front().config.stream_k);
  shape.may_stream = true;
  EXPECT_TRUE(rank_plans(shape, kH100).front().config.stream_k);
}

TEST(GemmPlan, NoCtaGetsOnlyTheNarrowTilesOfLikeGroups) {
  GemmShape shape = shape_of(65536, 512, 7168);
  shape.groups = 256;
  int checked = 0;
  for (const GemmPlan& plan : rank_plans(shape, kH100)) {
    if (plan.config.width_step() == plan.config.tile.width) continue;
    for (int tiles = 2; tiles <= 16; ++tiles) EXPECT_EQ(std::gcd(plan.ctas, tiles), 1) << plan.name();
    ++checked;
  }
  EXPECT_GE(checked, 3);
}

TEST(GemmPlan, FasterMemoryShortensOnlyWhatWaitsForIt) {
  GemmMachine faster = kH100;
  faster.bytes_per_second *= 1.4;
  const auto gain = [&](int64_t m) {
    const GemmShape shape = shape_of(m, 8192, 8192, {kBf16, kBf16});
    return rank_plans(shape, kH100).front().microseconds / rank_plans(shape, faster).front().microseconds;
  };
  EXPECT_GT(gain(1), 1.15);
  EXPECT_NEAR(gain(8192), 1, 0.01);
}

TEST(GemmShape, KeepsTheNameThatTuningFilesHold) {
  EXPECT_EQ(shape_of(1, 576, 1536, kPairs[4]).name(),
            "float8_e4m3fn_1x128 by mxfp4 576x1536 batches=1 groups=0 none bfloat16 staged");
}

}  // namespace
}  // namespace falchion::detail::cuda
