#include <algorithm>
#include <map>

#include "cuda/ops/gemm/reductions.hpp"
#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"
#include "cuda/ops/gemm/sm90/kernel.hpp"
#include "cuda/ops/gemm/sm90/params.hpp"
#include "cuda/ops/gemm/sm90/planner.hpp"
#include "cuda/ops/gemm/sm90/rounding.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

/// The tile for weights that the prepass has decoded to FP8.
constexpr TileShape kFp8PrepassTile{128, 256};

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

/// One call. Its workspace holds, in order: operands rounded to FP8, what all passes share, one pass's converted
/// operands, and stream-K's partial sums.
class HopperPlan final : public Plan {
 public:
  /// Lays out the operands. The plan is whole once it has been given a schedule for shape().
  HopperPlan(const GemmProblem& given, Fp8Rounding rounding, const Machine& machine, void* workspace)
      : start_(workspace),
        rounded_(rounding ? std::make_shared<RoundedOperands>(given, rounding, start_) : nullptr),
        problem_(rounded_ ? rounded_->problem() : given),
        machine_(machine),
        operand_plan_(problem_, rounding.tokens),
        after_shared_(start_),
        after_operands_(start_) {
    const GemmProblem& problem = problem_;
    if (operand_plan_.uses_fp8_prepass) Fp8Prepass(problem.b, after_shared_);  // takes its place: see run_rounded()
    if (!is_plain_store(problem))
      epilogue_ = std::make_shared<PlacedEpilogue>(problem, GemmConfig::kPatchRows, after_shared_);
    for_each_pass([&](const GemmProblem& pass, bool first) {
      WorkspaceParts parts = after_shared_;
      const HopperOperands operands(pass, operand_plan_, parts);
      if (first) shape_ = operands.shape();
      if (&pass == &problem) only_pass_.emplace(operands);
      if (parts.bytes_needed() >= after_operands_.bytes_needed()) after_operands_ = parts;
    });
    shape_.may_stream = has_room_for_stream_k() && problem.out.count > kMostUnstreamedTokens;
  }

  /// Of the first pass.
  [[nodiscard]] const GemmShape& shape() const { return shape_; }

  /// A last pass of another shape gets its own schedule, with the tile that was asked for.
  void set_schedule(const GemmPlan& schedule, TileShape asked_for = {}) {
    WorkspaceParts parts = after_operands_;
    schedule_ = schedule;
    asked_for_ = asked_for;
    stream_k_ = stream_params(schedule, parts);
    workspace_bytes_ = parts.bytes_needed();
  }

  [[nodiscard]] int64_t workspace_bytes() const override { return workspace_bytes_; }

  [[nodiscard]] PlanSummary summary() const override {
    return {schedule_.name(), shape_.name(), shape_.m, microseconds()};
  }

  [[nodiscard]] TileShape tile() const { return tile_shape(schedule_.config.tile); }
  [[nodiscard]] float microseconds() const {
    return schedule_.microseconds + (rounded_ ? rounded_->predicted_microseconds(Planner::of(machine_).machine()) : 0);
  }

  /// Takes the fastest schedule with this tile, or for zeros with any, that the offer has room for if any has.
  bool choose_schedule(TileShape tile, const Offer& offer) {
    for (GemmShape shape = shape_;; shape.may_stream = false) {
      const std::optional<GemmPlan> schedule = Planner::of(machine_).best(shape, tile);
      if (!schedule) return false;
      set_schedule(*schedule, tile);
      if (!schedule->config.stream_k || offer.allows(workspace_bytes_)) return true;
    }
  }

  void run() const override {
    // The tokens come last, so that the product finds them in the L2.
    if (rounded_) {
      rounded_->round_weights(machine_);
      rounded_->round_tokens(machine_);
    }
    run_rounded();
  }

  [[nodiscard]] const QuantizedRows* rounded_tokens() const override { return rounded_ ? rounded_->tokens() : nullptr; }

  void run_on_rounded_tokens() const override {
    rounded_->round_weights(machine_);
    run_rounded();
  }

  /// What it may launch with this tile, for any number of tokens.
  [[nodiscard]] std::vector<KernelSource> kernels(TileShape tile, int sm) const {
    const auto program = epilogue_ ? epilogue_->program : std::vector<Instruction>();
    std::vector<KernelSource> sources = {probe_source()};
    GemmShape shape = shape_;
    const auto add = [&](TileShape wanted) {
      for (const GemmConfig& config : configs_for(shape, wanted)) sources.push_back(hopper_source({config, program}));
    };
    shape.may_stream = has_room_for_stream_k();
    add(tile);
    if (operand_plan_.may_use_fp8_prepass) {
      shape.w = {Feed::kTile, to_fp8_type(problem_.b.format), {}, StageScales::kNone};
      shape.may_stream = false;
      add(kFp8PrepassTile);
      sources.push_back(fp8_prepass_source(shape_.w));
    }
    if (rounded_) rounded_->add_kernels(sm, sources);
    WorkspaceParts none(nullptr);
    HopperOperands(problem_, operand_plan_, none).add_kernels(sources);
    add_reduce_kernels(program, sources);
    return sources;
  }

 private:
  /// The layout has a place for both operands and partial sums, but the size that the manual promises for other
  /// precisions does not.
  [[nodiscard]] bool has_room_for_stream_k() const {
    return after_operands_.bytes_needed() == 0 || problem_.precision == Precision::kFp8;
  }

  template <class Visit>
  void for_each_pass(const Visit& visit) const {
    const int64_t tokens = operand_plan_.tokens_per_pass;
    if (tokens == problem_.m()) return visit(problem_, true);
    for (int64_t first = 0; first < problem_.m(); first += tokens) {
      visit(some_tokens(problem_, first, lesser(tokens, problem_.m() - first)), first == 0);
    }
  }

  [[nodiscard]] GemmPlan best(const HopperOperands& operands, TileShape tile) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): whether a tile has a plan does not depend on the tokens
    return Planner::of(machine_).best(operands.shape(), tile).value();
  }

  void run_rounded() const {
    if (!operand_plan_.uses_fp8_prepass) return run_passes(nullptr);
    // It is large and rare, and would make every plan slow to move. So the plan keeps only its place.
    WorkspaceParts parts = start_;
    const Fp8Prepass fp8(problem_.b, parts);
    fp8.prepare(*machine_.queue());
    run_passes(&fp8);
  }

  void run_passes(const Fp8Prepass* fp8) const {
    const Queue& queue = *machine_.queue();
    for_each_pass([&](const GemmProblem& pass, bool first) {
      WorkspaceParts parts = after_shared_;
      HopperOperands operands = only_pass_ ? *only_pass_ : HopperOperands(pass, operand_plan_, parts);
      if (first) operands.w.prepare(queue);
      operands.x.prepare(queue);
      const GemmPlan schedule = first || operands.shape() == shape_ ? schedule_ : best(operands, asked_for_);
      launch(pass, operands, schedule, {fp8 ? fp8->all_fit() : nullptr, 0});
      if (fp8) {
        operands.w = HopperOperand(fp8->operand(), Prepass::kNone, fp8->operand().data.dtype, parts);
        launch(pass, operands, best(operands, kFp8PrepassTile), {fp8->all_fit(), 1});
      }
      operands.finish(queue);
    });
    if (epilogue_) epilogue_->finish(queue);
  }

  void launch(const GemmProblem& pass, const HopperOperands& operands, const GemmPlan& schedule, Gate gate) const {
    const Queue& queue = *machine_.queue();
    const GemmConfig& config = schedule.config;
    GemmParams params = params_for(pass, operands, schedule);
    if (config.stream_k) params.stream = stream_k_;
    params.gate = gate;
    const Grid grid{schedule.ctas, schedule.split * schedule.multicast, config.shared_bytes(schedule.stages)};
    if (!epilogue_) return kernel_for(queue, HopperKernel{config}, hopper_source).launch(queue, grid, params);
    kernel_for(queue, HopperKernel{config, epilogue_->program}, hopper_source)
        .launch(queue, grid, ProgramParams{params, epilogue_->operands});
  }

  WorkspaceParts start_;  // after the rounded operands
  std::shared_ptr<const RoundedOperands> rounded_;
  const GemmProblem& problem_;
  Machine machine_;

  OperandPlan operand_plan_;
  WorkspaceParts after_shared_;
  WorkspaceParts after_operands_;
  std::shared_ptr<const PlacedEpilogue> epilogue_;
  std::optional<HopperOperands> only_pass_;  // of several, each is laid out in its turn
  GemmShape shape_{};

  GemmPlan schedule_{};
  TileShape asked_for_{};
  StreamParams stream_k_{};
  int64_t workspace_bytes_ = 0;
};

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

  [[nodiscard]] Planned<GemmProblem> plan(const GemmProblem& problem, const Machine& machine, const Offer& offer,
                                          int tile) const override {
    if (const auto refusal = hopper_refusal(problem); refusal || problem.is_empty()) return {.refusal = refusal};
    const TileShape wanted = tile == kBestTile ? TileShape{} : info().tiles[tile];
    if (problem.precision != Precision::kFp8) {
      HopperPlan plan(problem, {}, machine, offer.data);
      if (!plan.choose_schedule(wanted, offer)) return {.refusal = unsuitable_tile};
      return {std::move(plan)};
    }
    std::optional<HopperPlan> best;
    for (const Fp8Rounding rounding : useful_roundings(problem)) {
      HopperPlan plan(problem, rounding, machine, offer.data);
      if (!plan.choose_schedule(wanted, offer)) continue;
      if (!best || (offer.allows(plan.workspace_bytes()) && plan.microseconds() < best->microseconds())) {
        best.emplace(std::move(plan));
      }
    }
    if (!best) return {.refusal = unsuitable_tile};
    return {*std::move(best)};
  }

  [[nodiscard]] std::vector<AnyPlan> candidates(const GemmProblem& problem, const Machine& machine,
                                                void* workspace) const override {
    std::vector<AnyPlan> plans;
    for (auto& [microseconds, plan] : by_time(problem, machine, workspace)) plans.emplace_back(std::move(plan));
    return plans;
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& problem, const Machine& machine) const override {
    const std::vector<TileShape>& shapes = info().tiles;
    std::vector<int> order;
    for (const auto& [microseconds, plan] : by_time(problem, machine, nullptr)) {
      const auto index = int(std::ranges::find(shapes, plan.tile()) - shapes.begin());
      if (std::ranges::count(order, index) == 0) order.push_back(index);
    }
    return order;
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& problem, int tile, int sm) const override {
    std::vector<KernelSource> sources;
    for (const Fp8Rounding rounding : fp8_roundings(problem)) {
      const HopperPlan plan(problem, rounding, Machine(sm), nullptr);
      std::ranges::move(plan.kernels(info().tiles[tile], sm), std::back_inserter(sources));
    }
    return sources;
  }

 private:
  /// Every plan, under its predicted time.
  static std::multimap<float, HopperPlan> by_time(const GemmProblem& problem, const Machine& machine, void* workspace) {
    std::multimap<float, HopperPlan> plans;
    for (const Fp8Rounding rounding : useful_roundings(problem)) {
      HopperPlan plan(problem, rounding, machine, workspace);
      for (const GemmPlan& schedule : rank_plans(plan.shape(), Planner::of(machine).machine())) {
        plan.set_schedule(schedule);
        plans.emplace(plan.microseconds(), plan);
      }
    }
    return plans;
  }

  static std::string unsuitable_tile(const GemmProblem& p) {
    return concat("its tile does not suit ", p.a.data.dtype, " by ", p.b.data.dtype, p.groups ? " in groups" : "",
                  p.user_epilogue ? " with an epilogue" : "", "; that of 64x64 suits all");
  }
};

}  // namespace

const Family<GemmProblem>& hopper_gemm_family() {
  static const HopperGemm family;
  return family;
}

}  // namespace falchion::detail::cuda
