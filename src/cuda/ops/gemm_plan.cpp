#include "cuda/ops/gemm_plan.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/check.hpp"

namespace falchion::detail::cuda {
namespace {

// {tokens, warpgroups, steps, resident}
constexpr GemmTile kTiles[] = {
    {8, 1, 2, 4},   {16, 1, 2, 4},  {16, 2, 2, 2},  {32, 1, 2, 3},  {32, 2, 2, 2},
    {64, 1, 2, 2},  {64, 2, 2, 2},  {64, 3, 2, 1},  {64, 4, 2, 1},  {96, 2, 2, 1},
    {128, 1, 2, 1}, {128, 2, 2, 1}, {128, 3, 1, 1}, {192, 2, 1, 1}, {256, 2, 1, 1},
};

// The cost model's constants, in nanoseconds, fitted to timings of every plausible plan on an H100.
constexpr float kLoneStep = 107;      // a warpgroup's step when nothing competes with it
constexpr float kDecode = 85;         // the SM's time for one warpgroup's step: decoding,
constexpr float kMultiply = 1.15F;    // and the tensor cores, per token
constexpr float kFill = 0.00885F;     // per byte from the L2 into an SM
constexpr float kCopyLatency = 483;   // which the stages in flight must cover
constexpr float kMemory = 0.000288F;  // per byte from device memory
constexpr float kRound = 1430;        // filling the pipeline and storing a tile
constexpr float kReduce = 10.6F;      // per token and warpgroup, when K is split
constexpr float kNoHeadStart = 490;   // when the next kernel finds no room to start early
constexpr float kCrowding = 0.33F;    // CTAs that spare room adds to the busiest SM, by uneven placement

/// A maximum with a rounded corner: resources that are all nearly busy also delay each other.
float bottleneck(std::initializer_list<float> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return float(std::sqrt(std::sqrt(sum)));
}

/// CTAs that the busiest SM runs, at once or in turn.
int64_t load_of(const GemmMachine& machine, int64_t tiles, int split) {
  if (split == 1) return ceil_div(tiles, machine.multiprocessors);
  return 1 + std::ranges::count_if(machine.clusters, [&](const auto& clusters) { return clusters[split - 1] < tiles; });
}

float predict_nanoseconds(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan, int64_t tiles) {
  const GemmTile& tile = plan.config.tile;
  const PackedLayout weights{shape.format, shape.n, shape.k};
  const auto step_bytes = float(int64_t{tile.warpgroups} * PackedLayout::unit_bytes(shape.format) +
                                lesser(shape.m, tile.tokens) * GemmConfig::kTokenRowBytes);
  const float work = float(tile.warpgroups) * std::hypot(kDecode, kMultiply * float(tile.tokens));
  const float starved = kCopyLatency / ((float(plan.stages) - 1.5F) * float(tile.steps));
  const auto step_with = [&](float ctas) {
    return bottleneck({kLoneStep, starved, ctas * work, ctas * kFill * step_bytes});
  };

  const int64_t load = load_of(machine, tiles, plan.split);
  const int64_t rounds = ceil_div(load, plan.resident);
  const int64_t spare = plan.resident > 2 ? greater(plan.resident - load, 0) : 0;
  const float last_round = float(load - (rounds - 1) * plan.resident) + kCrowding * float(spare);
  const auto steps = float(2 * ceil_div(weights.steps() / 2, plan.split));
  const float on_chip = steps * (float(rounds - 1) * step_with(float(plan.resident)) + step_with(last_round));
  const float memory = kMemory * float(weights.bytes() + 2 * shape.m * shape.k);

  return bottleneck({on_chip, memory}) + kRound * float(rounds) +
         (plan.split > 1 ? kReduce * float(tile.tokens * tile.warpgroups) : 0) +
         (load >= plan.resident ? kNoHeadStart : 0);
}

/// As much as device memory delivers between one kernel's last load and the next one's first. More only gets in the
/// way of the kernel that is still running.
int prefetch_steps(const GemmConfig& config, int ctas) {
  constexpr int kBytes = 5'500'000;
  const int step_bytes = ctas * config.tile.warpgroups * PackedLayout::unit_bytes(config.format);
  return std::clamp(kBytes / step_bytes / 2 * 2, 4, 32);
}

std::optional<GemmPlan> plan_for(const GemmShape& shape, const GemmMachine& machine, const GemmTile& tile, int split,
                                 int resident) {
  const GemmConfig config{shape.format, shape.activation, shape.out, store_for(tile, split, shape.tma_out), tile};
  const int room = machine.shared_bytes(resident) - config.shared_bytes(0);
  const int stages = lesser(room / config.stage_bytes(), kMaxStages);
  if (stages < 3) return std::nullopt;  // two are being read while a third loads

  const int64_t tiles = ceil_div(shape.m, tile.tokens) * ceil_div(shape.n, tile.rows());
  const int capacity = machine.clusters[resident - 1][split - 1];
  if (split > 1) {
    const bool inbox_fits = !config.inbox_reuses_stages() || config.inbox_bytes() <= stages * config.stage_bytes();
    if (!inbox_fits || tiles > capacity || split > ceil_div(shape.k, 2 * kStepColumns)) return std::nullopt;
  }
  const int ctas = int(lesser(tiles, capacity)) * split;
  GemmPlan plan{config, split, resident, stages, ctas, prefetch_steps(config, ctas), 0};
  plan.microseconds = predict_nanoseconds(shape, machine, plan, tiles) / 1e3F;
  return plan;
}

}  // namespace

std::span<const GemmTile> gemm_tiles() { return kTiles; }

GemmStore store_for(const GemmTile& tile, int split, bool tma_out) {
  if (split > 1) return GemmStore::kReduce;
  return tma_out && tile.tokens >= 64 ? GemmStore::kStaged : GemmStore::kDirect;
}

std::string kernel_name(const GemmConfig& config) {
  constexpr const char* kStores[] = {"direct", "staged", "reduce"};
  return concat("falchion_gemm_", config.activation, '_', info_of(config.format).name,
                config.out == config.activation ? "" : concat("_to_", config.out), '_', config.tile.tokens, 'x',
                config.tile.rows(), '_', kStores[int(config.store)]);
}

std::string GemmPlan::name() const {
  return concat(kernel_name(config), " split=", split, " resident=", resident, " stages=", stages);
}

std::vector<GemmPlan> rank_plans(const GemmShape& shape, const GemmMachine& machine) {
  std::vector<GemmPlan> plans;
  for (const GemmTile& tile : kTiles) {
    for (int split = 1; split <= kMaxSplit; ++split) {
      for (int resident = 1; resident <= tile.resident; ++resident) {
        if (const auto plan = plan_for(shape, machine, tile, split, resident)) plans.push_back(*plan);
      }
    }
  }
  std::ranges::sort(plans, {}, &GemmPlan::microseconds);
  return plans;
}

}  // namespace falchion::detail::cuda
