#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/strides.hpp"
#include "cuda/ops/gemm/portable/compute_type.hpp"
#include "cuda/ops/gemm/portable/kernel.hpp"
#include "cuda/ops/gemm/reductions.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

/// `starts_anywhere`: a tile's first row need not be a multiple of `tile_rows`.
OperandConfig operand_config(const GemmOperand& operand, const PortableConfig& config, int tile_rows,
                             bool starts_anywhere) {
  const Rows& data = operand.data;
  OperandConfig result{Access::kScalar, true, data.dtype, operand.scaled, operand.scale.dtype, {}};
  if (operand.has_integer_format()) {
    result.format = operand.format;
    result.has_zero_points = operand.integers.has_zero_points;
    result.value_type = operand.integers.value_type;
  }
  if (operand.is_packed) {
    result.access = Access::kPacked;
    result.format = operand.format;
    return result;
  }
  const int64_t row_stride = data.level[0].stride;
  result.along_k = operand.rows == 1 || row_stride == 0 || std::abs(data.column_stride) <= std::abs(row_stride);

  const bool as_it_is = !operand.scaled && is_stored_type(config.compute_type, data.dtype);
  if (result.along_k) {
    const bool nibbles = data.dtype == DType::kFloat4E2M1FNx2 || data.dtype == DType::kUint4x2;
    const int run_bytes = bytes_of(data.dtype) * PortableConfig::kRunElements / (nibbles ? 2 : 1);
    const bool whole_runs = operand.columns % PortableConfig::kRunElements == 0 && !operand.pairs_down;
    if (whole_runs && has_aligned_rows(data, lesser(run_bytes, 16))) result.access = Access::kVector;
    if (as_it_is && has_aligned_rows(data, 16)) result.access = Access::kAsync;
  } else if (as_it_is && config.element_bytes() == 2 && tile_rows >= 64 && row_stride == 2 && !starts_anywhere) {
    // ldmatrix transposes only 16-bit elements. The columns are the lines that must be aligned.
    Rows columns = data;
    std::swap(columns.column_stride, columns.level[0].stride);
    const bool matrices_aligned = data.level[0].size == operand.rows || operand.rows % 8 == 0;
    if (matrices_aligned && has_aligned_rows(columns, 16)) result.access = Access::kAsync;
  }
  return result;
}

PortableConfig config_for(const GemmProblem& p, const PortableTile& tile) {
  PortableConfig config{
      .compute_type = compute_type_for(p), .tile = tile, .activation = p.activation, .grouped = p.groups.has_value()};
  config.rounds = config.compute_type == ComputeType::kFloat32 && p.precision == Precision::kFast;
  if (config.rounds) config.compute_type = ComputeType::kTf32;
  config.a = operand_config(p.a, config, tile.rows, config.grouped);
  config.b = operand_config(p.b, config, tile.columns, false);
  return with_fewest_warps(config);
}

/// A group leaves less than one tile unused, and a tile has at least one row.
int64_t tiles_down(const GemmProblem& p, const PortableTile& tile) {
  if (!p.groups) return ceil_div(p.m(), tile.rows);
  return lesser((p.m() + p.b.matrices * (tile.rows - 1)) / tile.rows, p.m());
}

int64_t tiles_in(const GemmProblem& p, const PortableTile& tile) {
  return p.batches() * tiles_down(p, tile) * ceil_div(p.n(), tile.columns);
}

/// A step costs an SM in proportion to the rows that it loads, until the products take over, and never less than one
/// trip to memory, which the CTAs on an SM make together.
float cost_of(const GemmProblem& p, const PortableTile& tile, int multiprocessors) {
  constexpr float kTripInRows = 200;
  const auto load = float(ceil_div(tiles_in(p, tile), multiprocessors));
  return std::hypot(kTripInRows, load * float(tile.rows + tile.columns), load * float(tile.rows * tile.columns) / 64);
}

std::vector<TileShape> tile_shapes() {
  std::vector<TileShape> shapes;
  for (const PortableTile& tile : kPortableTiles) shapes.push_back({tile.rows, tile.columns});
  return shapes;
}

using TileOrder = std::array<int, std::size(kPortableTiles)>;

TileOrder fastest_first(const GemmProblem& p, const Machine& machine) {
  TileOrder order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int tile) {
    return std::pair(cost_of(p, kPortableTiles[tile], machine.multiprocessors()), tile);
  });
  return order;
}

/// The columns under one scale, where a thread's run of elements would have two; or 0.
int64_t narrow_block(const GemmProblem& p) {
  for (const GemmOperand* operand : {&p.a, &p.b}) {
    const int64_t columns = operand->block.columns;
    if (operand->scaled && columns < p.k() && columns % PortableConfig::kRunElements != 0) return columns;
  }
  return 0;
}

class PortablePlan final : public Plan {
 public:
  PortablePlan(const GemmProblem& problem, const Queue* queue, void* workspace, int tile)
      : problem_(problem),
        queue_(queue),
        tile_(tile),
        config_(config_for(problem, kPortableTiles[tile])),
        parts_(workspace),
        epilogue_(std::make_unique<PlacedEpilogue>(problem, config_.tile.patch_rows(), parts_)) {}

  [[nodiscard]] int64_t workspace_bytes() const override { return parts_.bytes_needed(); }
  [[nodiscard]] PlanSummary summary() const override { return {portable_gemm_family().info().name_with(tile_)}; }

  void run() const override {
    const GemmProblem& p = problem_;
    const PortableParams params{.a = p.a,
                                .b = p.b,
                                .epilogue = epilogue_->operands,
                                .bias = p.bias,
                                .groups = p.groups.value_or(GroupOffsets{}),
                                .tiles_down = int(tiles_down(p, config_.tile)),
                                .swiglu_limit = p.swiglu_limit};
    kernel_for(*queue_, PortableKernel{config_, epilogue_->program}, portable_source)
        .launch(*queue_, {tiles_in(p, config_.tile), 1, config_.shared_bytes()}, params);
    epilogue_->finish(*queue_);
  }

 private:
  const GemmProblem& problem_;
  const Queue* queue_;
  int tile_;
  PortableConfig config_;
  WorkspaceParts parts_;
  std::unique_ptr<PlacedEpilogue> epilogue_;
};

/// Every tile adds along K in the same order, so a row's bits never depend on its batch.
class PortableGemm final : public Family<GemmProblem> {
 public:
  PortableGemm() : Family({.name = "portable_gemm", .instruction = "mma.sync", .tiles = tile_shapes()}) {}

  [[nodiscard]] Planned<GemmProblem> plan(const GemmProblem& problem, const Machine& machine, const Offer& offer,
                                          int tile) const override {
    if (narrow_block(problem) > 0) {
      return {.refusal = [](const GemmProblem& p) {
        return concat("on a GPU a scale must cover a multiple of 8 along K, or all of K, but one covers ",
                      narrow_block(p), " of ", p.k());
      }};
    }
    if (problem.is_empty()) return {};
    if (tile == kBestTile) tile = fastest_first(problem, machine).front();
    return {PortablePlan(problem, machine.queue(), offer.data, tile)};
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& p, const Machine& machine) const override {
    const TileOrder order = fastest_first(p, machine);
    return {order.begin(), order.end()};
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& p, int tile, int /*sm*/) const override {
    const std::vector<Instruction> program = p.epilogue().program;
    std::vector<KernelSource> sources = {portable_source({config_for(p, kPortableTiles[tile]), program})};
    add_reduce_kernels(program, sources);
    return sources;
  }
};

}  // namespace

const Family<GemmProblem>& portable_gemm_family() {
  static const PortableGemm family;
  return family;
}

}  // namespace falchion::detail::cuda
