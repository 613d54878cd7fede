#include "cuda/ops/gemm/sm90/plan.hpp"

#include <algorithm>
#include <limits>

#include "core/check.hpp"
#include "cuda/ops/gemm/sm90/cost.hpp"

namespace falchion::detail::cuda {
namespace {

// {width, warpgroups, resident, tokens on the left}. Wide ones come in small steps, so that one fills its last wave.
// clang-format off
constexpr GemmTile kTiles[] = {
    {8, 1, 4},   {16, 1, 4},  {16, 2, 2},  {32, 1, 3},  {32, 2, 2},  {48, 1, 3},
    {64, 1, 2},  {64, 2, 2},  {64, 3, 1},  {64, 4, 1},  {80, 3, 1},  {96, 2, 1},  {96, 3, 1},
    {128, 1, 1}, {128, 2, 1}, {128, 3, 1},
    {144, 2, 1}, {160, 2, 1}, {176, 2, 1}, {192, 2, 1}, {208, 2, 1}, {224, 2, 1}, {256, 2, 1},
    {128, 1, 2, true}, {128, 2, 1, true}, {192, 2, 1, true}, {256, 2, 1, true},
};
// clang-format on

constexpr const char* kStores[] = {"direct", "staged", "reduce", "program"};
constexpr int kFewestStages = 3;  // two are being read while a third loads

/// As much as device memory delivers between one kernel's last load and the next one's first. More only gets in the
/// way of the kernel that is still running.
int prefetch_k_blocks(const GemmConfig& config, int ctas) {
  constexpr int kBytes = 5'500'000;
  return std::clamp(kBytes / (ctas * config.left_bytes(kKBlockColumns)), config.packed() ? 2 : 1, 16);
}

/// Streams the last round of tiles, which is not full, with the one before it. Few tiles then change hands twice.
/// Returns whether that evens anything out.
bool share_out(GemmPlan& plan, int64_t tiles, int capacity, int64_t k_blocks) {
  constexpr int kMostSenders = 4;  // to one tile, whose last CTA reads them in turn
  const int64_t whole_tiles = greater(tiles / capacity - 1, 0) * capacity;
  const int64_t streamed = (tiles - whole_tiles) * k_blocks;
  const int64_t share = ceil_div(streamed, capacity);
  if (share % k_blocks == 0 || k_blocks > kMostSenders * share || tiles > std::numeric_limits<int>::max()) return false;
  plan.whole_tiles = int(whole_tiles);
  plan.share = int(share);
  plan.ctas = (whole_tiles > 0 ? capacity : int(ceil_div(streamed, share))) * plan.multicast;
  return true;
}

std::optional<GemmPlan> plan_for(const GemmShape& shape, const GemmMachine& machine, const GemmConfig& config,
                                 int split, int multicast, int resident) {
  const int room = machine.shared_bytes(resident) - config.shared_bytes(0);
  const int stages = lesser(room / config.stage_bytes(), kMaxStages);
  if (stages < kFewestStages) return std::nullopt;

  const auto [token_tiles, row_tiles] = tile_counts(shape, config.tile, multicast);
  // Each group may end in a tile that is not full.
  const int64_t clusters = shape.batches * lesser(token_tiles + shape.groups, shape.m) * row_tiles;
  const int capacity = machine.clusters[resident - 1][split * multicast - 1];
  if (capacity == 0) return std::nullopt;
  if (split > 1) {
    const bool inbox_fits = !config.inbox_reuses_stages() || config.inbox_bytes() <= stages * config.stage_bytes();
    if (!inbox_fits || clusters > capacity || split > ceil_div(shape.k, kKBlockColumns)) return std::nullopt;
  }
  GemmPlan plan{config, split, multicast, resident, stages, int(lesser(clusters, capacity)) * split * multicast};
  // Like groups have as many tiles each, of which the last is narrower. With an even number of CTAs, the same ones
  // would get those in every round.
  if (config.width_step() < config.tile.width && clusters > capacity && capacity % 2 == 0) --plan.ctas;
  if (config.stream_k && !share_out(plan, clusters, capacity, ceil_div(shape.k, kKBlockColumns))) return std::nullopt;
  plan.prefetch_k_blocks = prefetch_k_blocks(config, plan.ctas);
  plan.microseconds = predict_nanoseconds(shape, machine, plan) / 1e3F;
  return plan;
}

bool fits(const GemmConfig& config) {
  const int width = config.tile.width;
  const bool halves = width >= 128 && (config.long_sums ? config.grouped && !config.packed() : config.promotes());
  const bool by_64 = halves || config.right.feed == Feed::kTransposed || config.store == GemmStore::kProgram;
  const bool is_widest = config.long_sums && config.packed() && width == config.widest_promoted();
  // Finer steps would gain these too little for the kernels that they add.
  const bool by_32 = width > 128 && !is_widest && (config.grouped || (config.packed() && config.in_fp8()));
  return width % (config.right.scales == StageScales::kShared ? 128
                  : by_64                                     ? 64
                  : by_32                                     ? 32
                                                              : 8) ==
             0 &&
         config.least_registers() <= config.registers().consumer &&
         config.shared_bytes(kFewestStages) <= kH100.shared_bytes(1);
}

}  // namespace

std::string label(const GemmSide& side) {
  constexpr const char* kScales[] = {"", "_128x128", "_1x128"};
  if (side.feed != Feed::kPacked) {
    return concat(side.element, side.feed == Feed::kTransposed ? "_down" : "", kScales[int(side.scales)]);
  }
  if (!is_integer_format(side.format)) return info_of(side.format).name;
  return concat(side.scale, side.has_zero_points ? "_offset_" : "_scaled_", info_of(side.format).name);
}

std::span<const GemmTile> gemm_tiles() { return kTiles; }

TileCounts tile_counts(const GemmShape& shape, const GemmTile& tile, int multicast) {
  return {ceil_div(shape.m, tile.tokens() * (tile.tokens_left ? multicast : 1)),
          ceil_div(shape.n, tile.weight_rows() * (tile.tokens_left ? 1 : multicast))};
}

std::optional<GemmConfig> config_for(const GemmShape& shape, const GemmTile& tile, KCut cut) {
  GemmConfig config{shape.w, shape.x, tile, shape.store, shape.out, shape.activation, shape.groups > 0};
  if (tile.tokens_left) {
    // A row's bits depend on which side it is on, and on where K is cut.
    if (config.left_in_registers() || config.grouped || shape.batch_invariant) return std::nullopt;
    std::swap(config.left, config.right);
  } else if (config.right.scales == StageScales::kShared) {
    config.right.scales = StageScales::kEach;
  }
  if (cut != KCut::kNone && (shape.batch_invariant || shape.store == GemmStore::kProgram)) return std::nullopt;
  // Groups leave SMs idle only when there are a few tokens in all.
  if (cut != KCut::kNone && config.grouped && (cut == KCut::kStream || tile.width > 8)) return std::nullopt;
  if (cut == KCut::kCluster) config.store = GemmStore::kReduce;
  if (cut == KCut::kStream) {
    if (!shape.may_stream || tile.tokens() <= kMostUnstreamedTokens || tile.warpgroups == 1) return std::nullopt;
    if (is_integer(shape.out)) return std::nullopt;
    config.stream_k = true;
  }
  if (config.store == GemmStore::kStaged && tile.width < 64) config.store = GemmStore::kDirect;

  config.long_sums = shape.may_sum_long && config.in_fp8() && !config.has_stage_scales();
  if (config.long_sums && !fits(config)) config.long_sums = false;
  // Rounding integers takes so many instructions that it beats 16 bits only where many tokens share them.
  const bool rounds = config.packed() && config.in_fp8() && rounds_to_fp8(config.left.format);
  if (rounds && !config.carries()) return std::nullopt;
  return fits(config) ? std::optional(config) : std::nullopt;
}

std::string kernel_name(const GemmConfig& config) {
  const GemmTile& tile = config.tile;
  const GemmSide& x = tile.tokens_left ? config.left : config.right;
  const bool activates = config.activation != Activation::kNone;
  return concat("falchion_", config.grouped ? "grouped_" : "", "gemm_", label(x), '_',
                label(tile.tokens_left ? config.right : config.left), activates ? "_" : "",
                activates ? kActivationNames[int(config.activation)] : "",
                config.out == x.element ? "" : concat("_to_", config.out), '_', tile.tokens(), 'x', tile.weight_rows(),
                tile.tokens_left ? "t_" : "_", kStores[int(config.store)], config.stream_k ? "_streamed" : "",
                config.long_sums ? "_long" : "");
}

std::string GemmShape::name() const {
  return concat(label(x), " by ", label(w), ' ', n, 'x', k, " batches=", batches, " groups=", groups, ' ',
                kActivationNames[int(activation)], ' ', out, ' ', kStores[int(store)],
                batch_invariant ? " batch_invariant" : "");
}

std::string GemmPlan::name() const {
  return concat(kernel_name(config), " split=", split, " pair=", multicast, " resident=", resident, " stages=", stages);
}

std::vector<GemmPlan> rank_plans(const GemmShape& shape, const GemmMachine& machine, TileShape only) {
  std::vector<GemmPlan> plans;
  for (const GemmTile& tile : kTiles) {
    if (only != TileShape{} && tile_shape(tile) != only) continue;
    const std::optional<GemmConfig> whole = config_for(shape, tile);
    if (!whole) continue;
    const std::optional<GemmConfig> cut = config_for(shape, tile, KCut::kCluster);
    const auto streamed =
        shape.batches * shape.m > kMostUnstreamedTokens ? config_for(shape, tile, KCut::kStream) : std::nullopt;
    const auto add = [&](const GemmConfig& config, int split, int multicast) {
      for (int resident = config.registers().resident; resident >= 1; --resident) {
        if (const auto plan = plan_for(shape, machine, config, split, multicast, resident)) plans.push_back(*plan);
      }
    };
    // A pair loads whole boxes, and TMA is slow to fill those with zeros.
    const bool fills_two_tiles = shape.m > tile.tokens() && shape.n > tile.weight_rows();
    for (int multicast = 1; multicast <= (whole->can_multicast() && fills_two_tiles ? 2 : 1); ++multicast) {
      add(*whole, 1, multicast);
      if (streamed) add(*streamed, 1, multicast);
    }
    for (int split = 2; cut && split <= kMaxSplit; ++split) add(*cut, split, 1);
  }
  std::ranges::sort(plans, {}, &GemmPlan::microseconds);
  return plans;
}

}  // namespace falchion::detail::cuda
