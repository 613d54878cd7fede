#include <algorithm>

#include "cuda/ops/gemm/reductions.hpp"
#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"
#include "cuda/ops/gemm/sm90/kernel.hpp"
#include "cuda/ops/gemm/sm90/params.hpp"
#include "cuda/ops/gemm/sm90/planner.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

/// The tile for prefolded weights.
constexpr TileShape kFp8PrepassTile{128, 256};

/// One call, with all that it keeps in the workspace. Over a null workspace it only counts.
class Product {
 public:
  Product(const GemmProblem& problem, void* workspace) : problem_(problem), operand_plan_(problem), parts_(workspace) {
    if (operand_plan_.uses_fp8_prepass) fp8_prepass_.emplace(problem.b, parts_);
    if (!is_plain_store(problem)) {
      epilogue_ = std::make_unique<Epilogue>(problem.epilogue());
      reductions_.emplace(problem, *epilogue_, GemmConfig::kPatchRows, parts_);
    }
  }

  [[nodiscard]] int64_t workspace_bytes() const {
    int64_t bytes = 0;
    for_each_pass([&](const GemmProblem& pass, bool /*first*/) {
      WorkspaceParts parts = parts_;
      const HopperOperands operands(pass, operand_plan_, parts);
      bytes = greater(bytes, parts.bytes_needed());
    });
    return bytes;
  }

  /// choose(shape) gives the plan.
  template <class Choose>
  void run(const Queue& queue, const Choose& choose) const {
    if (fp8_prepass_) fp8_prepass_->prepare(queue);
    for_each_pass([&](const GemmProblem& pass, bool first) {
      WorkspaceParts parts = parts_;
      HopperOperands operands(pass, operand_plan_, parts);
      if (first) operands.w.prepare(queue);
      operands.x.prepare(queue);
      launch(queue, pass, operands, choose(operands.shape()), false);
      if (fp8_prepass_) {
        operands.w = HopperOperand(fp8_prepass_->operand(), Prepass::kNone, fp8_prepass_->operand().data.dtype, parts);
        launch(queue, pass, operands, Planner::of(queue).best(operands.shape(), kFp8PrepassTile), true);
      }
      operands.finish(queue);
    });
    if (reductions_) reductions_->finish(queue);
  }

 private:
  template <class Visit>
  void for_each_pass(const Visit& visit) const {
    const int64_t tokens = operand_plan_.tokens_per_pass;
    if (tokens == problem_.m()) return visit(problem_, true);
    for (int64_t first = 0; first < problem_.m(); first += tokens) {
      visit(some_tokens(problem_, first, lesser(tokens, problem_.m() - first)), first == 0);
    }
  }

  void launch(const Queue& queue, const GemmProblem& pass, const HopperOperands& operands, const GemmPlan& plan,
              bool on_fp8_weights) const {
    GemmParams params = params_for(pass, operands, plan);
    WorkspaceParts parts = parts_;
    params.stream = stream_params(plan, parts);
    if (fp8_prepass_) params.gate = {fp8_prepass_->all_fit(), int{on_fp8_weights}};
    const Grid grid{plan.ctas, plan.split * plan.multicast, plan.config.shared_bytes(plan.stages)};
    if (!epilogue_) return kernel_for(queue, HopperKernel{plan.config}, hopper_source).launch(queue, grid, params);
    kernel_for(queue, HopperKernel{plan.config, epilogue_->program}, hopper_source)
        .launch(queue, grid, ProgramParams{params, epilogue_->operands});
  }

  const GemmProblem& problem_;
  OperandPlan operand_plan_;
  WorkspaceParts parts_;
  std::optional<Fp8Prepass> fp8_prepass_;
  std::unique_ptr<Epilogue> epilogue_;
  std::optional<Reductions> reductions_;
};

std::vector<GemmConfig> configs_for(const GemmShape& shape, TileShape wanted) {
  std::vector<GemmConfig> configs;
  for (const GemmTile& tile : gemm_tiles()) {
    if (tile_shape(tile) != wanted || !config_for(shape, tile)) continue;
    for (const KCut cut : {KCut::kNone, KCut::kCluster, KCut::kStream}) {
      if (const auto config = config_for(shape, tile, cut)) configs.push_back(*config);
    }
  }
  return configs;
}

/// A shape may stand for two tiles, with the tokens on either side.
std::vector<TileShape> tile_shapes() {
  std::vector<TileShape> shapes;
  for (const GemmTile& tile : gemm_tiles()) {
    if (std::ranges::count(shapes, tile_shape(tile)) == 0) shapes.push_back(tile_shape(tile));
  }
  return shapes;
}

class HopperGemm final : public Family<GemmProblem> {
 public:
  HopperGemm()
      : Family({.name = "hopper_gemm", .sm = 90, .later_too = false, .instruction = "wgmma", .tiles = tile_shapes()}) {}

  [[nodiscard]] const char* obstacle(const GemmProblem& p, int tile) const override {
    if (const char* obstacle = hopper_obstacle(p)) return obstacle;
    if (tile == kBestTile || !configs_for(hopper_shape(p), info().tiles[tile]).empty()) return nullptr;
    return "its tile does not suit these operands or this epilogue; that of 64x64 suits all";
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& p, const Queue* queue) const override {
    const std::vector<TileShape>& shapes = info().tiles;
    std::vector<int> order;
    GemmShape shape = hopper_shape(p);
    shape.may_stream = false;
    for (const GemmPlan& plan : rank_plans(shape, queue ? Planner::of(*queue).machine() : kH100)) {
      const auto index = int(std::ranges::find(shapes, tile_shape(plan.config.tile)) - shapes.begin());
      if (std::ranges::count(order, index) == 0) order.push_back(index);
    }
    return order;
  }

  [[nodiscard]] int64_t workspace_bytes(const GemmProblem& p, int /*tile*/) const override {
    return Product(p, nullptr).workspace_bytes();
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& p, int tile, int /*sm*/) const override {
    const OperandPlan operand_plan(p);
    WorkspaceParts none(nullptr);
    const HopperOperands operands(p, operand_plan, none);
    GemmShape shape = hopper_shape(p);
    const auto program = is_plain_store(p) ? std::vector<Instruction>() : p.epilogue().program;
    std::vector<KernelSource> sources = {probe_source(kGroupLanes)};
    const auto add = [&](TileShape wanted) {
      for (const GemmConfig& config : configs_for(shape, wanted)) sources.push_back(hopper_source({config, program}));
    };
    add(info().tiles[tile]);
    if (operand_plan.may_use_fp8_prepass) {
      shape.w = {Feed::kTile, to_fp8_type(p.b.format), {}, StageScales::kNone};
      shape.may_stream = false;
      add(kFp8PrepassTile);
      sources.push_back(fp8_prepass_source(p.b.format));
    }
    operands.add_kernels(sources);
    add_reduce_kernels(program, sources);
    return sources;
  }

  void run(const Queue& queue, const GemmProblem& p, int tile, void* workspace) const override {
    Product(p, workspace).run(queue, [&](const GemmShape& shape) -> const GemmPlan& {
      return Planner::of(queue).best(shape, tile == kBestTile ? TileShape{} : info().tiles[tile]);
    });
  }
};

}  // namespace

const Family<GemmProblem>& hopper_gemm_family() {
  static const HopperGemm family;
  return family;
}

GemmShape hopper_shape(const GemmProblem& problem) {
  const OperandPlan operand_plan(problem);
  WorkspaceParts none(nullptr);
  GemmShape shape = HopperOperands(problem, operand_plan, none).shape();
  // A workspace holds either operands or partial sums.
  shape.may_stream = none.bytes_needed() == 0 && !operand_plan.uses_fp8_prepass;
  return shape;
}

int64_t hopper_plan_workspace_bytes(const GemmProblem& problem, const GemmPlan& plan) {
  if (!plan.config.stream_k) return Product(problem, nullptr).workspace_bytes();
  WorkspaceParts parts(nullptr);
  stream_params(plan, parts);
  return parts.bytes_needed();
}

std::optional<GemmPlan> plan_given_workspace(int device_index, const GemmProblem& problem) {
  if (problem.out.count <= kMostUnstreamedTokens || problem.groups) return std::nullopt;
  const GemmShape shape = hopper_shape(problem);
  if (!shape.may_stream) return std::nullopt;
  return Planner::of(Queue(device_index, nullptr)).best(shape, {});
}

void run_hopper_plan(const Queue& queue, const GemmProblem& problem, const GemmPlan& plan, void* workspace) {
  if (OperandPlan(problem).tokens_per_pass < problem.m()) {
    fail_at_run_time("these tokens go in several passes, and each has plans of its own");
  }
  Product(problem, workspace).run(queue, [&](const GemmShape& /*unused*/) -> const GemmPlan& { return plan; });
}

}  // namespace falchion::detail::cuda
