#include "cuda/ops/gemm_plan.hpp"

#include <algorithm>
#include <optional>

#include "core/check.hpp"

namespace falchion::detail::cuda {
namespace {

constexpr GemmTile kTiles[] = {
    {8, 2, 2, 3},   {8, 4, 2, 1},   {8, 1, 2, 4},   {8, 3, 2, 2}, {16, 2, 2, 3},  {16, 4, 2, 1},  {16, 1, 2, 4}, {16, 3, 2, 2},
    {32, 2, 2, 2},  {32, 4, 2, 1},  {32, 1, 2, 4}, {32, 3, 2, 1}, {64, 2, 2, 2},  {64, 4, 2, 1}, {64, 3, 2, 1}, {64, 2, 1, 2}, {96, 2, 1, 1}, {96, 4, 1, 1}, {96, 3, 1, 1},
    {128, 2, 1, 1}, {128, 4, 1, 1}, {128, 3, 1, 1}, {192, 2, 1, 1}, {192, 3, 1, 1}, {256, 2, 1, 1},
};

float predict(const GemmShape& shape, const GemmMachine& machine, const GemmPlan& plan, int64_t tiles) {
  const GemmTile& tile = plan.config.tile;
  const auto steps = float(2 * ceil_div(ceil_div(shape.k, 2 * kStepColumns), plan.split));
  const auto per_sm = float(ceil_div(tiles * plan.split, machine.multiprocessors));
  return per_sm * (steps * float(tile.warpgroups * greater(2 * tile.tokens + 30, 140) + 40) + 1500 + (plan.split > 1 ? 20 * tile.tokens + 200 * plan.split : 0)) / 1700;
}

std::optional<GemmPlan> plan_for(const GemmShape& shape, const GemmMachine& machine, const GemmTile& tile, int split,
                                 int resident) {
  const bool staged = shape.tma_out && tile.tokens >= 64;
  const GemmStore store = split > 1 ? GemmStore::kReduce : staged ? GemmStore::kStaged : GemmStore::kDirect;
  const GemmConfig config{shape.format, shape.activation, shape.out, store, tile};

  const int stages = lesser((machine.shared_bytes(resident) - config.shared_bytes(0)) / config.stage_bytes(), kMaxStages);
  if (stages < 3) return std::nullopt;

  const int64_t tiles = ceil_div(shape.m, tile.tokens) * ceil_div(shape.n, tile.rows());
  const int capacity = machine.clusters[resident - 1][split - 1];
  if (split > 1) {
    const bool inbox_fits = !config.inbox_reuses_stages() || config.inbox_bytes() <= stages * config.stage_bytes();
    if (!inbox_fits || tiles > capacity || split > ceil_div(shape.k, 2 * kStepColumns)) return std::nullopt;
  }
  GemmPlan plan{.config = config,
                .split = split,
                .resident = resident,
                .stages = stages,
                .ctas = int(lesser(tiles, capacity)) * split,
                .prefetch_steps = 8};
  plan.microseconds = predict(shape, machine, plan, tiles);
  return plan;
}

}  // namespace

std::span<const GemmTile> gemm_tiles() { return kTiles; }

std::string kernel_name(const GemmConfig& config) {
  constexpr const char* kStores[] = {"direct", "staged", "reduce"};
  return concat("falchion_gemm_", config.activation, '_', info_of(config.format).name,
                config.out == config.activation ? "" : concat("_to_", config.out), '_', config.tile.tokens, 'x',
                config.tile.rows(), 'x', config.tile.steps * kStepColumns, '_', kStores[int(config.store)]);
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
  std::ranges::stable_sort(plans, {}, &GemmPlan::microseconds);
  return plans;
}

}  // namespace falchion::detail::cuda
