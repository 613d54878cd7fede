#include "cuda/ops/gemm/sm90/cost.hpp"

#include <algorithm>
#include <cmath>

namespace falchion::detail::cuda {
namespace {

/// One warpgroup's k-block, in nanoseconds: a fixed part, and a part for each row of the right operand.
struct LoopCost {
  float alone;  ///< when nothing competes with it
  float alone_per_row;
  float feed;  ///< of the SM's time
  float multiply_per_row;
};

constexpr LoopCost kTiles16{75, 1.08F, 105, 2.54F};
constexpr LoopCost kTiles8{178, 0.24F, 65, 1.41F};
constexpr LoopCost kDecoding{234, 0.92F, 168, 2.19F};
constexpr LoopCost kWidening{249, 1.96F, 260, 2.69F};
constexpr LoopCost kToFp8{238, 1.23F, 177, 1.31F};
constexpr LoopCost kRounding{330, 1.23F, 270, 1.31F};

constexpr float kOwnScale = 0.62F;          // more for each right row that has its own scale
constexpr float kFill = 0.01F;              // per byte from the L2 into an SM
constexpr float kCopyLatency = 806;         // which the stages in flight must cover
constexpr float kCachedWeight = 0.000131F;  // per byte out of the L2. Many SMs ask for the same tokens at once,
constexpr float kCachedToken = 0.000012F;   // and are answered together
constexpr float kMemory = 0.00031F;         // per byte from device memory
constexpr float kRound = 1090;              // filling the pipeline and storing a tile,
constexpr float kStore = 1.72F;             // with this for each right row and warpgroup,
constexpr float kTrade = 0.22F;             // and this for each right row where lanes must trade their sums
constexpr float kReduce = 11.2F;            // per right row and warpgroup, when K is split,
constexpr float kRank = 113;                // and for each part
constexpr float kFixup = 3;                 // per right row and warpgroup, when stream-K writes or reads them
constexpr float kOutOfStep = 1.08F;         // its wide or FP8 tiles lose by not loading what their neighbours do
constexpr float kMulticast = 2400;          // for two CTAs that wait for each other,
constexpr float kMulticastPower = 0.99F;    // which draw less power
constexpr float kNoHeadStart = 841;         // when the next kernel finds no room to start early
constexpr float kPrepass = 2200;            // for a kernel before the product,
constexpr float kPrepassMemory = 0.00036F;  // and for each byte that it moves
// CTAs that each spare place adds to the busiest SM, by uneven placement: with room for two, and for more.
constexpr float kCrowding[] = {0.064F, 0.574F};

LoopCost loop_cost(const GemmConfig& config) {
  if (config.packed() && config.in_fp8()) return rounds_to_fp8(config.left.format) ? kRounding : kToFp8;
  if (config.left_in_registers()) return config.promotes() ? kWidening : kDecoding;
  if (config.in_fp8()) return kTiles8;
  const float scale = float(bytes_of(config.right.element)) / 2;
  return {kTiles16.alone * scale, kTiles16.alone_per_row * scale, kTiles16.feed * scale,
          kTiles16.multiply_per_row * scale};
}

/// A maximum with a rounded corner: resources that are all nearly busy also delay each other.
float bottleneck(int sharpness, std::initializer_list<float> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return float(std::pow(sum, 1.0 / sharpness));
}

/// What a problem comes to. Groups are taken to get their tokens at random.
struct Amount {
  float matrices;  ///< of weights
  float token_tiles;
  float width;  ///< that is multiplied, on average
};

Amount amount_of(const GemmShape& shape, const GemmPlan& plan) {
  const GemmTile& tile = plan.config.tile;
  const auto whole = float(shape.batches * tile_counts(shape, tile, plan.multicast).tokens);
  const auto width = float(tile.width);
  if (shape.groups == 0) return {float(shape.batches), whole, width};
  const auto groups = float(shape.groups);
  const float used = greater(groups * (1 - std::pow(1 - 1 / groups, float(shape.m))), 1.0F);
  const float tiles = greater(used, float(shape.m) / width + used / 2);
  // A group's last tile, if wide, leaves out some of its products.
  return {used, tiles, tile.width < 128 ? width : lesser((float(shape.m) + 0.4F * used * width) / tiles, width)};
}

/// CTAs that the busiest SM runs, at once or in turn.
int64_t load_of(const GemmMachine& machine, int64_t clusters, const GemmPlan& plan) {
  if (plan.split == 1) return ceil_div(clusters * plan.multicast, machine.multiprocessors);
  return 1 + std::ranges::count_if(machine.clusters, [&](const auto& most) { return most[plan.split - 1] < clusters; });
}

/// What one CTA's work under stream-K comes to.
float streamed_k_blocks(const GemmPlan& plan, int64_t k_blocks) {
  const int64_t whole = plan.whole_tiles / (plan.ctas / plan.multicast) * k_blocks;
  return float(whole) + float(plan.share) * (plan.config.tile.width > 128 || plan.config.in_fp8() ? kOutOfStep : 1);
}

}  // namespace

float predict_prepass_nanoseconds(float bytes) { return kPrepass + kPrepassMemory * bytes; }

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan) {
  const GemmConfig& config = plan.config;
  const GemmTile& tile = config.tile;
  const LoopCost loop = loop_cost(config);
  const Amount amount = amount_of(shape, plan);
  const auto left_bytes = float(config.left_bytes(kKBlockColumns));
  const float right_bytes = float(config.right_bytes(kKBlockColumns)) *
                            lesser(float(tile.tokens_left ? shape.n : shape.m) / float(tile.width), 1.0F);

  const float per_row = loop.multiply_per_row + (config.right.scales == StageScales::kEach ? kOwnScale : 0);
  const float work = float(tile.warpgroups) * std::hypot(loop.feed, per_row * amount.width);
  const float starved = kCopyLatency * kKBlockColumns / ((float(plan.stages) - 1.5F) * float(config.stage_columns()));
  const auto k_block_time = [&](float ctas) {
    return bottleneck(8, {loop.alone + loop.alone_per_row * amount.width, starved, ctas * work,
                          ctas * kFill * (left_bytes + right_bytes)});
  };

  const auto clusters = int64_t(std::ceil(amount.token_tiles * float(tile_counts(shape, tile, plan.multicast).rows)));
  const int64_t load = load_of(machine, clusters, plan);
  const int64_t rounds = ceil_div(load, plan.resident);
  const float crowding = kCrowding[plan.resident > 2 ? 1 : 0] * float(greater(plan.resident - load, 0));
  const float last_round = float(load - (rounds - 1) * plan.resident) + crowding;
  const int64_t k_blocks = ceil_div(shape.k, kKBlockColumns);
  const float all_rounds = float(rounds - 1) * k_block_time(float(plan.resident)) + k_block_time(last_round);
  const float on_chip = config.stream_k ? streamed_k_blocks(plan, k_blocks) * k_block_time(1)
                                        : float(ceil_div(k_blocks, plan.split)) * all_rounds;

  const float cache = float(clusters * k_blocks) *
                      (float(plan.multicast) * left_bytes * (tile.tokens_left ? kCachedToken : kCachedWeight) +
                       right_bytes * (tile.tokens_left ? kCachedWeight : kCachedToken));
  const float row_bytes =
      tile.tokens_left ? float(kKBlockColumns * bytes_of(shape.w.element)) : left_bytes / float(tile.height());
  const float memory = kMemory * (amount.matrices * float(shape.n * k_blocks) * row_bytes +
                                  float(shape.batches * shape.m * shape.k * bytes_of(shape.x.element)));
  const float streaming = bottleneck(4, {on_chip, cache, memory});

  const auto sums = float(tile.width * tile.warpgroups);
  const float round = kRound + kStore * sums + (config.packed() || tile.tokens_left ? 0 : kTrade * float(tile.width));
  const float fixup = config.stream_k ? kFixup * sums * float(1 + ceil_div(k_blocks - 1, plan.share)) : 0;
  return fixup + (plan.multicast > 1 ? kMulticastPower * streaming + kMulticast : streaming) + round * float(rounds) +
         (plan.split > 1 ? kReduce * sums + kRank * float(plan.split) : 0) + (load >= plan.resident ? kNoHeadStart : 0);
}

}  // namespace falchion::detail::cuda
