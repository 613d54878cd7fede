#include <algorithm>

#include "cuda/ops/gemm/sm80/kernel.hpp"
#include "cuda/ops/gemm/sm80/operands.hpp"
#include "cuda/ops/gemm/sm80/plan.hpp"
#include "cuda/ops/gemm/sm90/params.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

/// One call. Its workspace holds either converted operands or partial sums.
class AmperePlan final : public Plan {
 public:
  /// Lays out the operands. The plan is whole once it has been given a schedule for shape().
  AmperePlan(const GemmProblem& problem, const Machine& machine, void* workspace)
      : queue_(machine.queue()),
        after_operands_(workspace),
        operands_(problem, after_operands_),
        shape_{.m = problem.m(),
               .n = problem.n(),
               .k = problem.k(),
               .batches = problem.batches(),
               .groups = problem.groups ? problem.groups->groups : 0,
               .tokens = problem.a.data.dtype,
               .weights = operands_.weights(),
               .batch_invariant = problem.batch_invariant,
               .may_cut = after_operands_.bytes_needed() == 0 && !problem.batch_invariant} {}

  [[nodiscard]] const AmpereShape& shape() const { return shape_; }
  [[nodiscard]] const AmpereOperands& operands() const { return operands_; }

  void set_schedule(const AmpereSchedule& schedule) {
    WorkspaceParts parts = after_operands_;
    schedule_ = schedule;
    stream_ = {.whole_tiles = uint32_t(schedule.whole_tiles), .share = uint32_t(schedule.share)};
    if (schedule.share > 0) {
      const int64_t sums = schedule.ctas * schedule.config.tile.tokens * schedule.config.tile.rows;
      stream_.partials = reinterpret_cast<float*>(parts.take(sums * int{sizeof(float)}));
      stream_.flags = reinterpret_cast<uint64_t*>(parts.take(schedule.ctas * int{sizeof(uint64_t)}));
      stream_.password = stream_password();
    }
    workspace_bytes_ = parts.bytes_needed();
  }

  [[nodiscard]] int64_t workspace_bytes() const override { return workspace_bytes_; }

  [[nodiscard]] PlanSummary summary() const override {
    return {schedule_.name(), shape_.name(), shape_.m, schedule_.microseconds};
  }

  void run() const override {
    constexpr int kBandTokens = 1024;
    const AmpereSchedule& s = schedule_;
    AmpereParams params = operands_.params();
    params.depth = int(s.depth);
    params.token_tiles = uint32_t(s.token_tiles);
    params.row_tiles = uint32_t(s.row_tiles);
    params.band_tiles = kBandTokens / s.config.tile.tokens;
    params.tiles = uint32_t(s.tiles);
    params.stream = stream_;
    params.list_pitch = uint32_t(s.split > 1 ? s.split * s.share : s.depth);
    operands_.prepare(*queue_);
    const Grid grid{.ctas = s.ctas, .shared_bytes = s.config.shared_bytes(), .may_start_early = false};
    kernel_for(*queue_, s.config, ampere_source).launch(*queue_, grid, params);
    operands_.finish(*queue_);
  }

 private:
  const Queue* queue_;
  WorkspaceParts after_operands_;
  AmpereOperands operands_;
  AmpereShape shape_;

  AmpereSchedule schedule_{};
  StreamParams stream_{};
  int64_t workspace_bytes_ = 0;
};

class AmpereGemm final : public Family<GemmProblem> {
 public:
  AmpereGemm() : Family({.name = "ampere_gemm", .instruction = "mma.sync", .tiles = ampere_tiles()}) {}

  [[nodiscard]] Planned<GemmProblem> plan(const GemmProblem& problem, const Machine& machine, const Offer& offer,
                                          int tile) const override {
    if (const auto refusal = ampere_refusal(problem); refusal || problem.is_empty()) return {.refusal = refusal};
    AmperePlan plan(problem, machine, offer.data);
    for (AmpereShape shape = plan.shape();; shape.may_cut = false) {
      const std::optional<AmpereSchedule> schedule = best_ampere_schedule(shape, tile, machine);
      if (!schedule) return {.refusal = unsuitable_tile};
      plan.set_schedule(*schedule);
      if (!shape.may_cut || plan.workspace_bytes() == 0 || offer.allows(plan.workspace_bytes()))
        return {std::move(plan)};
    }
  }

  [[nodiscard]] std::vector<AnyPlan> candidates(const GemmProblem& problem, const Machine& machine,
                                                void* workspace) const override {
    std::vector<AnyPlan> plans;
    AmperePlan plan(problem, machine, workspace);
    for (const AmpereSchedule& schedule : ampere_schedules(plan.shape(), kBestTile, machine)) {
      plan.set_schedule(schedule);
      plans.emplace_back(AmperePlan(plan));
    }
    return plans;
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& problem, const Machine& machine) const override {
    std::vector<int> order;
    for (const AmpereSchedule& each :
         ampere_schedules(AmperePlan(problem, machine, nullptr).shape(), kBestTile, machine)) {
      if (std::ranges::count(order, each.tile) == 0) order.push_back(each.tile);
    }
    return order;
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& problem, int tile, int sm) const override {
    const AmperePlan plan(problem, Machine(sm), nullptr);
    std::vector<KernelSource> sources;
    if (const auto config = ampere_config(plan.shape(), tile, Machine(sm))) sources.push_back(ampere_source(*config));
    plan.operands().add_kernels(sources);
    return sources;
  }

 private:
  static std::string unsuitable_tile(const GemmProblem& p) {
    return concat("its tile does not suit ", p.a.data.dtype, " by ", p.b.data.dtype,
                  p.batch_invariant ? " under batch_invariant" : "");
  }
};

}  // namespace

const Family<GemmProblem>& ampere_gemm_family() {
  static const AmpereGemm family;
  return family;
}

}  // namespace falchion::detail::cuda
