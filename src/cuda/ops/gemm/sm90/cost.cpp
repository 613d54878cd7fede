#include "cuda/ops/gemm/sm90/cost.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace falchion::detail::cuda {
namespace {

LoopCost loop_cost(const GemmConfig& config, const CostModel& model) {
  if (config.carries()) return rounds_to_fp8(config.left.format) ? model.rounding : model.carrying;
  if (config.rescales()) return model.rescaling;
  if (config.packed() && config.in_fp8()) return config.long_sums ? model.to_fp8_long : model.to_fp8;
  if (config.left_in_registers() && config.promotes()) return model.widening_promoted;
  if (config.left_in_registers()) return config.packed() ? model.decoding : model.widening;
  if (config.in_fp8()) return config.long_sums ? model.tiles8_long : model.tiles8;
  const float scale = float(bytes_of(config.right.element)) / 2;
  const LoopCost& base = model.tiles16;
  return {base.alone * scale, base.alone_per_row * scale, base.feed * scale, base.multiply_per_row * scale};
}

/// A maximum with a rounded corner: resources that are all nearly busy also delay each other.
/// It is the norm of order 2^Squarings.
template <int Squarings>
float bottleneck(std::initializer_list<float> times) {
  double sum = 0;
  for (double time : times) {
    for (int i = 0; i < Squarings; ++i) time *= time;
    sum += time;
  }
  for (int i = 0; i < Squarings; ++i) sum = std::sqrt(sum);
  return float(sum);
}

/// What a problem comes to. Groups are taken to get their tokens at random.
struct Amount {
  float matrices;  ///< of weights
  float token_tiles;
  float width;  ///< that is multiplied, on average
};

/// How many pieces of a size a group needs after its first, on average. Routers are a little less even than chance.
float further_pieces(float mean, float size) {
  const float deviation = std::sqrt(mean) + 0.05F * mean;
  if (deviation > size / 2) return greater(mean / size - 0.5F, 0.0F);
  const int certain = greater(int(mean / size) - 2, 0);
  auto pieces = float(certain);
  for (int i = certain + 1; i <= certain + 5; ++i) {
    pieces += std::erfc((float(i) * size + 0.5F - mean) / (std::numbers::sqrt2_v<float> * deviation)) / 2;
  }
  return pieces;
}

Amount amount_of(const GemmShape& shape, const GemmPlan& plan) {
  const GemmTile& tile = plan.config.tile;
  const auto whole = float(shape.batches * tile_counts(shape, tile, plan.multicast).tokens);
  const auto width = float(tile.width);
  if (shape.groups == 0) return {float(shape.batches), whole, width};
  const auto groups = float(shape.groups);
  const float used = greater(groups * (1 - std::pow(1 - 1 / groups, float(shape.m))), 1.0F);
  const auto pieces = [&](int size) { return used + groups * further_pieces(float(shape.m) / groups, float(size)); };
  const int step = plan.config.width_step();
  return {used, pieces(tile.width), lesser(float(step) * pieces(step) / pieces(tile.width), width)};
}

/// CTAs that the busiest SM runs, at once or in turn.
int64_t load_of(const GemmMachine& machine, int64_t clusters, const GemmPlan& plan) {
  if (plan.split == 1) return ceil_div(clusters * plan.multicast, machine.multiprocessors);
  return 1 + std::ranges::count_if(machine.clusters, [&](const auto& most) { return most[plan.split - 1] < clusters; });
}

/// What one CTA's work under stream-K comes to.
float streamed_k_blocks(const GemmPlan& plan, int64_t k_blocks, const CostModel& model) {
  const int64_t whole = plan.whole_tiles / (plan.ctas / plan.multicast) * k_blocks;
  return float(whole) +
         float(plan.share) * (plan.config.tile.width > 128 || plan.config.in_fp8() ? model.out_of_step : 1);
}

float trading(const GemmConfig& config, const CostModel& model) {
  return config.packed() || config.tile.tokens_left ? 0 : model.trade * float(config.tile.width);
}

/// Storing one tile and finding the next, while the producer goes on loading.
float between_tiles(const GemmConfig& config, const Amount& amount, const CostModel& model) {
  const float store = (config.in_fp8() ? model.next_store_fp8 : model.next_store) * amount.width;
  return float(config.tile.warpgroups) * (model.next_tile + store) + trading(config, model) +
         (config.grouped && config.tile.width == 8 ? model.search : 0);
}

/// What nothing hides: the start, adding up the sums where K is cut, and the last store.
float start_and_end(const GemmPlan& plan, int64_t load, int64_t k_blocks, const CostModel& model) {
  const GemmConfig& config = plan.config;
  const auto sums = float(config.tile.width * config.tile.warpgroups);
  const float start = (load >= plan.resident ? model.no_head_start : 0) + (plan.multicast > 1 ? model.multicast : 0);
  const float fixup = config.stream_k ? model.fixup * sums * float(1 + ceil_div(k_blocks - 1, plan.share)) : 0;
  const float reduction = plan.split > 1 ? model.reduce * sums + model.rank * float(plan.split) : 0;
  return start + fixup + reduction + model.tile + model.store * sums + trading(config, model);
}

/// Of device memory, beside an H100's.
float slowness(const GemmMachine& machine) { return float(kH100.bytes_per_second / machine.bytes_per_second); }

}  // namespace

float predict_nanoseconds(PrepassBytes bytes, const GemmMachine& machine, const CostModel& model) {
  return (bytes.tokens > 0 ? model.token_prepass + model.token_byte * bytes.tokens : 0) +
         (bytes.weights > 0 ? model.weight_prepass + slowness(machine) * model.weight_byte * bytes.weights : 0);
}

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan,
                          const CostModel& model) {
  const GemmConfig& config = plan.config;
  const GemmTile& tile = config.tile;
  const LoopCost loop = loop_cost(config, model);
  const Amount amount = amount_of(shape, plan);
  const auto left_bytes = float(config.left_bytes(kKBlockColumns));
  const float right_bytes = float(config.right_bytes(kKBlockColumns)) *
                            lesser(float(tile.tokens_left ? shape.n : shape.m) / float(tile.width), 1.0F);

  const auto clusters = int64_t(std::ceil(amount.token_tiles * float(tile_counts(shape, tile, plan.multicast).rows)));
  const int64_t load = load_of(machine, clusters, plan);
  const int64_t rounds = ceil_div(load, plan.resident);
  // A group's narrower last tile counts as a whole one: it is decoded all the same, and the busiest SM draws few.
  const auto width = float(tile.width);

  const float per_row = loop.multiply_per_row + (config.right.scales == StageScales::kEach ? model.own_scale : 0);
  const float work = float(tile.warpgroups) * std::hypot(loop.feed, per_row * width);
  // Tiles that share weights take them from device memory only once.
  const float uncached = amount.matrices / greater(amount.token_tiles, amount.matrices);
  const float weight_bytes = uncached * (tile.tokens_left ? right_bytes : left_bytes);
  const float starved = (model.copy_latency + uncached * model.memory_latency) * kKBlockColumns /
                        ((float(plan.stages) - 1.5F) * float(config.stage_columns()));
  const auto k_block_time = [&](float ctas) {
    return bottleneck<3>({loop.alone + loop.alone_per_row * width, starved, ctas * work,
                          ctas * model.fill * (left_bytes + right_bytes),
                          ctas * model.fill_from_memory * weight_bytes});
  };

  const int64_t k_blocks = ceil_div(shape.k, kKBlockColumns);
  const float late = greater(1 - model.head_start * float(plan.split) / float(k_blocks), 0.0F);
  const float uneven = model.crowding[plan.split == 1 ? 0 : 1 + plan.split % 2][plan.resident > 2 ? 1 : 0];
  const float crowding = (uneven + late * model.late_crowding) * float(greater(plan.resident - load, 0));
  const float last_round = float(load - (rounds - 1) * plan.resident) + crowding;
  const float all_rounds = float(rounds - 1) * k_block_time(float(plan.resident)) + k_block_time(last_round);
  const float loops = config.stream_k ? streamed_k_blocks(plan, k_blocks, model) * k_block_time(1)
                                      : float(ceil_div(k_blocks, plan.split)) * all_rounds;
  const float on_chip = loops + between_tiles(config, amount, model) * float(greater(load - plan.resident, 0));

  const float cache =
      float(clusters * k_blocks) *
      (float(plan.multicast) * left_bytes * (tile.tokens_left ? model.cached_token : model.cached_weight) +
       right_bytes * (tile.tokens_left ? model.cached_weight : model.cached_token));
  const float row_bytes =
      tile.tokens_left ? float(kKBlockColumns * bytes_of(shape.w.element)) : left_bytes / float(tile.height());
  const auto token_bytes = float(shape.k * bytes_of(shape.x.element) + shape.n * bytes_of(shape.out));
  const float memory = model.memory * (amount.matrices * float(shape.n * k_blocks) * row_bytes +
                                       float(shape.batches * shape.m) * token_bytes);
  const float busy = bottleneck<2>({on_chip, cache, slowness(machine) * memory});
  const float throttled = model.cache_power * cache * busy / (busy + model.heating);
  return busy + throttled + start_and_end(plan, load, k_blocks, model);
}

}  // namespace falchion::detail::cuda
