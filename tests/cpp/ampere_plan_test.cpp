// The Ampere GEMM's schedules, on stand-ins for each GPU that it serves.
#include <gtest/gtest.h>

#include <random>

#include "cuda/ops/gemm/sm80/plan.hpp"

namespace falchion::detail::cuda {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr GemmSide kNvfp4 = GemmSide::packed({Format::kNvfp4});
constexpr GemmSide kWeights[] = {kNvfp4,
                                 GemmSide::packed({Format::kMxfp8}),
                                 GemmSide::packed({Format::kInt8Block1x128, 0, 0, DType::kFloat32, true}),
                                 {Feed::kTile, kBf16, {}, StageScales::kNone},
                                 {Feed::kTile, DType::kFloat8E4M3FN, {}, StageScales::kEach}};

void expect_sound(const AmpereShape& shape, const AmpereSchedule& s, const Machine& machine) {
  SCOPED_TRACE(concat(shape.m, " tokens, ", shape.name(), ": ", s.name()));
  EXPECT_LE(s.config.shared_bytes(), machine.shared_bytes(s.resident));
  EXPECT_GT(s.microseconds, 0);
  if (s.share == 0) {
    EXPECT_EQ(s.whole_tiles, s.tiles);
    return;
  }
  // A CTA that another waits for must have work, and the shares must cover the list.
  EXPECT_TRUE(shape.may_cut);
  EXPECT_EQ(s.whole_tiles % s.ctas, 0);
  if (s.split > 1) {
    EXPECT_EQ(s.ctas, s.tiles * s.split);
    EXPECT_EQ(ceil_div(s.depth, s.share), s.split);
  } else {
    EXPECT_EQ(shape.groups, 0);
    EXPECT_GE(s.ctas * s.share, (s.tiles - s.whole_tiles) * s.depth);
  }
}

TEST(AmperePlan, EveryScheduleFitsItsGpuAndCoversItsProduct) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the cases are the same in every run
  const auto up_to = [&](int bits) { return int64_t(random() % (1U << random() % (bits + 1))) + 1; };
  for (int turn = 0; turn < 400; ++turn) {
    const Machine machine(std::array{80, 86, 89, 100, 120}[random() % 5]);
    const AmpereShape shape{.m = up_to(14),
                            .n = up_to(16),
                            .k = 16 * up_to(11),
                            .groups = turn % 3 == 0 ? int(up_to(8)) : 0,
                            .tokens = kBf16,
                            .weights = kWeights[turn % std::size(kWeights)],
                            .may_cut = turn % 4 > 0};
    const std::vector<AmpereSchedule> all = ampere_schedules(shape, kBestTile, machine);
    ASSERT_FALSE(all.empty());
    for (const AmpereSchedule& schedule : all) expect_sound(shape, schedule, machine);
  }
}

TEST(AmperePlan, FewTokensGetANarrowTileOnEverySmAndManyTheWidest) {
  const auto best = [](int64_t m) {
    const AmpereShape shape{.m = m, .n = 4096, .k = 14336, .tokens = kBf16, .weights = kNvfp4, .may_cut = true};
    return ampere_schedules(shape, kBestTile, Machine(80)).front();
  };
  EXPECT_EQ(best(1).config.tile.tokens, 16);
  EXPECT_GE(best(1).ctas, 120);
  EXPECT_EQ(best(4096).config.tile.tokens, 128);
}

}  // namespace
}  // namespace falchion::detail::cuda
