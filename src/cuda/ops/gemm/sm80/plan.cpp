#include "cuda/ops/gemm/sm80/plan.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "cuda/ops/gemm/sm80/cost.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"
#include "cuda/ops/gemm/tuning.hpp"

namespace falchion::detail::cuda {
namespace {

// {tokens, rows, a warp's tokens, a warp's rows, steps, resident}. A warp takes all the tokens, so that each weight is
// decoded once, and two strips, so that each fragment of tokens is read for two products.
constexpr AmpereTile kTiles[] = {{16, 64, 16, 32, 4, 1},  {16, 128, 16, 32, 2, 2}, {32, 128, 32, 32, 2, 2},
                                 {64, 128, 64, 32, 2, 1}, {64, 256, 64, 32, 1, 1}, {128, 256, 128, 32, 1, 1}};

/// The tiles of this height add along K in one order, and agree on which MX rows take the slower loop.
constexpr int kInvariantRows = 128;

/// Whole tiles; for few tiles, split-K; and stream-K, unless the tiles fill their last wave.
void add_schedules(const AmpereShape& shape, AmpereSchedule whole, int64_t slots, std::vector<AmpereSchedule>& to) {
  constexpr int64_t kMostSplit = 16;
  whole.ctas = lesser(whole.tiles, slots);
  to.push_back(whole);
  if (!shape.may_cut) return;

  AmpereSchedule cut = whole;
  cut.whole_tiles = 0;
  for (int64_t most = lesser(slots / whole.tiles, lesser(whole.depth, kMostSplit)); most > 1; most = cut.split / 2) {
    cut.share = ceil_div(whole.depth, most);
    cut.split = ceil_div(whole.depth, cut.share);
    cut.ctas = whole.tiles * cut.split;
    to.push_back(cut);
  }

  // The last full wave is shared too, so that a share is a tile or more wherever there are enough.
  cut.split = 1;
  cut.whole_tiles = greater(whole.tiles / slots - 1, 0) * slots;
  const int64_t listed = (whole.tiles - cut.whole_tiles) * whole.depth;
  cut.share = ceil_div(listed, slots);
  cut.ctas = cut.whole_tiles > 0 ? slots : ceil_div(listed, cut.share);
  const bool differs = whole.depth % cut.share != 0 && cut.share % whole.depth != 0;
  if (shape.groups == 0 && differs && cut.share * kMostSplit >= whole.depth && listed < 1 << 30) to.push_back(cut);
}

/// What a thread has worked out for one machine.
class Answers {
 public:
  explicit Answers(const Machine& machine) : name_(machine.name()), tuning_(Tuning::default_file()) {}

  std::optional<AmpereSchedule> best(const AmpereShape& shape, int tile, const Machine& machine) {
    constexpr size_t kMostAnswers = 2048;
    const Key key{shape.m, shape.n, shape.k, tile};
    for (auto [known, end] = answers_.equal_range(key); known != end; ++known) {
      if (known->second.first == shape) return known->second.second;
    }
    const std::vector<AmpereSchedule> all = ampere_schedules(shape, tile, machine);
    if (all.empty()) return std::nullopt;
    const std::string* const tuned = tuning_.find(name_, shape.name(), shape.m);
    const auto found = tuned ? std::ranges::find(all, *tuned, &AmpereSchedule::name) : all.end();
    if (answers_.size() == kMostAnswers) answers_.clear();
    return answers_.emplace(key, std::pair(shape, found == all.end() ? all.front() : *found))->second.second;
  }

 private:
  using Key = std::array<int64_t, 4>;

  std::string name_;
  Tuning tuning_;
  std::multimap<Key, std::pair<AmpereShape, AmpereSchedule>> answers_;
};

}  // namespace

std::string AmpereShape::name() const {
  return concat("mma.sync ", tokens, " by ", label(weights), ' ', n, 'x', k, " batches=", batches, " groups=", groups,
                batch_invariant ? " batch_invariant" : "");
}

std::string kernel_name(const AmpereConfig& c) {
  return concat("falchion_ampere_gemm_", c.grouped ? "grouped_" : "", c.tokens, '_', label(c.weights), '_',
                c.tile.tokens, 'x', c.tile.rows, '_', c.stages, "_stages");
}

std::string AmpereSchedule::name() const {
  return concat(kernel_name(config), " resident=", resident, ' ',
                split > 1   ? concat("split=", split)
                : share > 0 ? "streamed"
                            : "whole");
}

std::vector<TileShape> ampere_tiles() {
  std::vector<TileShape> shapes;
  for (const AmpereTile& tile : kTiles) shapes.push_back({tile.tokens, tile.rows});
  return shapes;
}

std::optional<AmpereConfig> ampere_config(const AmpereShape& shape, int tile, const Machine& machine) {
  constexpr int kMostStages = 5;
  AmpereConfig config{shape.tokens, shape.weights, kTiles[tile], 0, shape.groups > 0};
  AmpereTile& t = config.tile;
  if (shape.batch_invariant && t.rows != kInvariantRows) return std::nullopt;
  // Block scales need a second set of accumulators.
  if (config.block_scales() && t.warp_tokens * t.warp_rows > 64 * 32) return std::nullopt;
  if (config.block_scales() && t.tokens > 16) t.resident = 1;
  if (shape.weights.element == shape.tokens) {
    // 16-bit weights fill a stage with half the columns. With nothing to decode, square warps read the least.
    t.steps = ceil_div(t.steps, 2);
    if (t.warp_tokens > 64) t.warp_tokens = t.warp_rows = 64;
  }

  // CTAs share an SM only if each has three stages.
  config.stages = 3;
  if (config.shared_bytes() > machine.shared_bytes(t.resident)) t.resident = 1;
  config.stages = kMostStages;
  while (config.stages > 2 && config.shared_bytes() > machine.shared_bytes(t.resident)) --config.stages;
  return config;
}

std::vector<AmpereSchedule> ampere_schedules(const AmpereShape& shape, int tile, const Machine& machine) {
  std::vector<AmpereSchedule> all;
  for (int each = 0; each < std::ssize(kTiles); ++each) {
    const auto config = tile == kBestTile || tile == each ? ampere_config(shape, each, machine) : std::nullopt;
    if (!config) continue;
    const AmpereTile& t = config->tile;
    // A group leaves less than one tile unused, and a tile has at least one token.
    const int64_t token_tiles = shape.groups > 0
                                    ? lesser((shape.m + int64_t{shape.groups} * (t.tokens - 1)) / t.tokens, shape.m)
                                    : ceil_div(shape.m, t.tokens);
    AmpereSchedule whole{.config = *config,
                         .tile = each,
                         .token_tiles = token_tiles,
                         .row_tiles = ceil_div(shape.n, t.rows),
                         .depth = ceil_div(shape.k, t.stage_columns())};
    whole.tiles = whole.whole_tiles = shape.batches * token_tiles * whole.row_tiles;
    for (whole.resident = 1; whole.resident <= t.resident; ++whole.resident) {
      add_schedules(shape, whole, int64_t{whole.resident} * machine.multiprocessors(), all);
    }
  }
  // Those that leave a second CTA's room unused are there already.
  std::erase_if(all,
                [&](const AmpereSchedule& s) { return s.ctas <= int64_t{s.resident - 1} * machine.multiprocessors(); });
  for (AmpereSchedule& schedule : all) schedule.microseconds = predict_microseconds(shape, schedule, machine);
  std::ranges::sort(all, {},
                    [](const AmpereSchedule& s) { return std::tuple(s.microseconds, s.tile, s.ctas, s.share); });
  return all;
}

std::optional<AmpereSchedule> best_ampere_schedule(const AmpereShape& shape, int tile, const Machine& machine) {
  if (machine.queue()) {
    thread_local std::map<std::pair<Partition, int>, Answers> answers;
    Answers& known = answers.try_emplace({machine.queue()->partition(), machine.sm()}, machine).first->second;
    return known.best(shape, tile, machine);
  }
  const std::vector<AmpereSchedule> all = ampere_schedules(shape, tile, machine);
  return all.empty() ? std::nullopt : std::optional(all.front());
}

}  // namespace falchion::detail::cuda
