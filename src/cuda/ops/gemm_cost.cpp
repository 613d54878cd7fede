#include "cuda/ops/gemm_cost.hpp"

#include <algorithm>
#include <cmath>

namespace falchion::detail::cuda {
namespace {

/// One warpgroup's span of K, in nanoseconds.
struct LoopCost {
  float alone;     ///< when nothing competes with it
  float feed;      ///< the SM's time: for the left operand,
  float multiply;  ///< and for each row of the right one
  float promote;   ///< what its own promotion adds to `alone`, for each such row
};

constexpr LoopCost kTiles16{100, 75, 2.3F, 0};
constexpr LoopCost kTiles8{150, 45, 1.2F, 1.8F};
constexpr LoopCost kDecoding{214, 170, 2.3F, 0};
constexpr LoopCost kWidening{400, 200, 2.35F, 3.0F};
constexpr LoopCost kFolding{300, 140, 1.3F, 2.0F};
constexpr LoopCost kShifting{330, 170, 1.3F, 2.0F};

constexpr float kFill = 0.00885F;     // per byte from the L2 into an SM
constexpr float kCopyLatency = 483;   // which the stages in flight must cover
constexpr float kCache = 0.00008F;    // per byte out of the L2
constexpr float kMemory = 0.000288F;  // per byte from device memory
constexpr float kRound = 1430;        // filling the pipeline and storing a tile
constexpr float kReduce = 10.6F;      // per right row and warpgroup, when K is split
constexpr float kPair = 500;          // starting and ending together
constexpr float kTrade = 1.0F;        // per right row, to turn a tile of undecoded weights
constexpr float kNoHeadStart = 490;   // when the next kernel finds no room to start early
constexpr float kCrowding = 0.33F;    // CTAs that spare room adds to the busiest SM, by uneven placement

LoopCost loop_cost(const GemmConfig& config) {
  if (config.packed() && config.in_fp8()) return config.left.format == Format::kMxfp4 ? kFolding : kShifting;
  if (config.left_in_registers()) return config.promotes() ? kWidening : kDecoding;
  if (config.in_fp8()) return kTiles8;
  const float scale = float(bytes_of(config.right.element)) / 2;
  return {kTiles16.alone * scale, kTiles16.feed * scale, kTiles16.multiply * scale,
          config.promotes() ? kWidening.promote : 0};
}

/// A maximum with a rounded corner: resources that are all nearly busy also delay each other.
float bottleneck(std::initializer_list<float> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return float(std::sqrt(std::sqrt(sum)));
}

/// What a problem comes to. Groups are taken to get their tokens at random.
struct Amount {
  float matrices;  ///< of weights
  float token_tiles;
};

Amount amount_of(const GemmShape& shape, const GemmPlan& plan) {
  const GemmTile& tile = plan.config.tile;
  const auto whole = float(shape.batches * tile_counts(shape, tile, plan.pair).tokens);
  if (shape.groups == 0) return {float(shape.batches), whole};
  const auto groups = float(shape.groups);
  const float used = greater(groups * (1 - std::pow(1 - 1 / groups, float(shape.m))), 1.0F);
  const float last_tile = tile.width >= 128 ? 0.33F : 0.5F;  // of a wide one, half may be skipped
  return {used, greater(used, float(shape.m) / float(tile.width) + used * last_tile)};
}

/// CTAs that the busiest SM runs, at once or in turn.
int64_t load_of(const GemmMachine& machine, int64_t clusters, const GemmPlan& plan) {
  if (plan.split == 1) return ceil_div(clusters * plan.pair, machine.multiprocessors);
  return 1 + std::ranges::count_if(machine.clusters, [&](const auto& most) { return most[plan.split - 1] < clusters; });
}

}  // namespace

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan) {
  const GemmConfig& config = plan.config;
  const GemmTile& tile = config.tile;
  const LoopCost loop = loop_cost(config);
  const auto width = float(tile.width);
  const auto left_bytes = float(config.left_bytes(kSpanColumns));
  const float right_bytes =
      float(config.right_bytes(kSpanColumns)) * lesser(float(tile.tokens_left ? shape.n : shape.m) / width, 1.0F);

  const float work = float(tile.warpgroups) * std::hypot(loop.feed, loop.multiply * width);
  const float starved = kCopyLatency * kSpanColumns / ((float(plan.stages) - 1.5F) * float(config.stage_columns()));
  const auto span_with = [&](float ctas) {
    return bottleneck(
        {loop.alone + loop.promote * width, starved, ctas * work, ctas * kFill * (left_bytes + right_bytes)});
  };

  const Amount amount = amount_of(shape, plan);
  const auto clusters = int64_t(std::ceil(amount.token_tiles * float(tile_counts(shape, tile, plan.pair).rows)));
  const int64_t load = load_of(machine, clusters, plan);
  const int64_t rounds = ceil_div(load, plan.resident);
  const int64_t spare = plan.resident > 2 ? greater(plan.resident - load, 0) : 0;
  const float last_round = float(load - (rounds - 1) * plan.resident) + kCrowding * float(spare);
  const int64_t spans = ceil_div(shape.k, kSpanColumns);
  const float on_chip = float(ceil_div(spans, plan.split)) *
                        (float(rounds - 1) * span_with(float(plan.resident)) + span_with(last_round));

  const float cache = kCache * float(clusters * spans) * (float(plan.pair) * left_bytes + right_bytes);
  const float row_bytes =
      tile.tokens_left ? float(kSpanColumns * bytes_of(shape.w.element)) : left_bytes / float(tile.height());
  const float memory = kMemory * (amount.matrices * float(shape.n * spans) * row_bytes +
                                  float(shape.batches * shape.m * shape.k * bytes_of(shape.x.element)));

  const float round = kRound + (config.packed() || tile.tokens_left ? 0 : kTrade * width);
  return bottleneck({on_chip, cache, memory}) + round * float(rounds) + (plan.pair > 1 ? kPair : 0) +
         (plan.split > 1 ? kReduce * width * float(tile.warpgroups) : 0) + (load >= plan.resident ? kNoHeadStart : 0);
}

}  // namespace falchion::detail::cuda
