#include "api/registry.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/operators.hpp"

namespace falchion::detail {
namespace {

template <class Problem>
struct Entry {
  std::string_view cpu_name;
  void (*on_cpu)(const Problem&);
  std::vector<const cuda::Family<Problem>*> on_gpu;
};

Entry<NormParams> entry_for(const NormParams*) { return {"cpu_rms_norm", cpu::rms_norm, {&cuda::rms_norm_family()}}; }

Entry<QuantizeProblem> entry_for(const QuantizeProblem*) {
  return {"cpu_quantize", cpu::quantize, {&cuda::quantize_family()}};
}

Entry<GemmProblem> entry_for(const GemmProblem*) { return {"cpu_gemm", cpu::gemm_in_order, cuda::gemm_families()}; }

template <class Problem>
const Entry<Problem>& entry() {
  static const Entry<Problem> instance = entry_for(static_cast<const Problem*>(nullptr));
  return instance;
}

/// A fake tensor may name a GPU that is not there.
std::optional<int> sm_of(Device device) {
  return device.kind == Device::Kind::kCuda ? cuda::find_sm(device.index) : std::nullopt;
}

/// The GPU's own machine if it has this compute capability, and otherwise a stand-in.
cuda::Machine machine_for(Device device, int sm, std::optional<cuda::Queue>& queue) {
  return sm_of(device) == sm ? cuda::Machine(queue.emplace(device.index, nullptr)) : cuda::Machine(sm);
}

/// A refusal does not depend on the machine.
template <class Problem>
cuda::Refusal<Problem> refusal_of(Operator<Problem> op, const Problem& problem) {
  return op.family->plan(problem, cuda::Machine(op.family->info().sm), {}, op.tile).refusal;
}

/// Returns use(family, plan) for the first family that takes the problem, or throws the last one's refusal.
template <class Problem, class Use>
auto with_best_plan(const Check& check, const Problem& problem, const cuda::Machine& machine, const cuda::Offer& offer,
                    const Use& use) {
  cuda::Refusal<Problem> last = [](const Problem& /*unused*/) { return concat("no operator runs on such a GPU"); };
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    if (!family->info().runs_on(machine.sm())) continue;
    cuda::Planned<Problem> planned = family->plan(problem, machine, offer, cuda::kBestTile);
    if (!planned.refusal) return use(*family, planned.plan);
    last = planned.refusal;
  }
  check.fail(Error::Kind::kValue, last(problem));
}

}  // namespace

template <class Problem>
std::string Operator<Problem>::name() const {
  return family ? family->info().name_with(tile) : std::string(entry<Problem>().cpu_name);
}

template <class Problem>
std::span<const Operator<Problem>> registered_operators() {
  static const auto all = [] {
    std::vector<Operator<Problem>> operators;
    for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
      for (int tile = 0; tile < std::ssize(family->info().tiles); ++tile) operators.push_back({family, tile});
    }
    operators.push_back({nullptr, 0});
    return operators;
  }();
  return all;
}

template <class Problem>
std::vector<Operator<Problem>> Dispatch<Problem>::ranked(std::optional<int> target) const {
  if (!target && on_cpu()) return {{nullptr, 0}};
  std::vector<Operator<Problem>> operators;
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    if (obstacle({family, cuda::kBestTile}, target)) continue;
    std::vector<int> tiles(family->info().tiles.size());
    std::iota(tiles.begin(), tiles.end(), 0);
    std::optional<cuda::Queue> queue;
    const int sm = target.value_or(sm_of(device_).value_or(family->info().sm));
    if (!problem_.is_empty()) tiles = family->rank(problem_, machine_for(device_, sm, queue));
    for (const int tile : tiles) operators.push_back({family, tile});
  }
  return operators;
}

template <class Problem>
std::optional<std::string> Dispatch<Problem>::wrong_device(Operator<Problem> op, std::optional<int> target) const {
  if (!op.family) {
    if (target) return concat("it runs on the CPU, but the target is sm_", *target);
    return on_cpu() ? std::nullopt : std::optional(concat("it runs on the CPU, but the tensors are on ", device_));
  }
  if (!target && on_cpu()) return "it runs on a GPU, but the tensors are on the CPU";
  const cuda::FamilyInfo& info = op.family->info();
  if (const std::optional<int> sm = target ? target : sm_of(device_); sm && !info.runs_on(*sm)) {
    return concat("it needs sm_", info.sm, info.later_too ? " or later" : "", ", but the GPU is sm_", *sm);
  }
  return std::nullopt;
}

template <class Problem>
std::optional<std::string> Dispatch<Problem>::obstacle(Operator<Problem> op, std::optional<int> target) const {
  if (auto cause = wrong_device(op, target); cause || !op.family) return cause;
  const cuda::Refusal<Problem> refusal = refusal_of(op, problem_);
  return refusal ? std::optional(refusal(problem_)) : std::nullopt;
}

template <class Problem>
int64_t Dispatch<Problem>::workspace_bytes(Operator<Problem> op) const {
  if (!op.family) return 0;
  std::optional<cuda::Queue> queue;
  const cuda::FamilyInfo& info = op.family->info();
  const int sm = sm_of(device_).value_or(info.sm);
  const cuda::Machine machine = machine_for(device_, info.runs_on(sm) ? sm : info.sm, queue);
  return op.family->plan(problem_, machine, {.can_grow = true}, op.tile).plan->workspace_bytes();
}

template <class Problem>
std::vector<cuda::KernelSource> Dispatch<Problem>::kernels(int target) const {
  return with_best_plan(check_, problem_, cuda::Machine(target), {}, [&](const auto& family, auto& /*plan*/) {
    std::vector<cuda::KernelSource> sources;
    for (int tile = 0; tile < std::ssize(family.info().tiles); ++tile) {
      std::ranges::move(family.kernels(problem_, tile, target), std::back_inserter(sources));
    }
    return sources;
  });
}

template <class Problem>
std::vector<std::string> Dispatch<Problem>::compile(Operator<Problem> op, int target) const {
  std::vector<std::string> names;
  if (!op.family) return names;
  for (const cuda::KernelSource& source : op.family->kernels(problem_, op.tile, target)) {
    cuda::precompile(source, target);
    names.push_back(source.name);
  }
  return names;
}

template <class Problem>
cuda::AnyPlan Launcher::plan(const Problem& problem, const cuda::Offer& offer, const Operator<Problem>* op) const {
  const auto unless_empty = [&](cuda::AnyPlan&& plan) {
    return problem.is_empty() ? cuda::AnyPlan() : std::move(plan);
  };
  if (!queue_) return unless_empty(cuda::SimplePlan([&problem] { entry<Problem>().on_cpu(problem); }));
  const cuda::Machine machine(*queue_);
  if (!op) {
    return with_best_plan(check_, problem, machine, offer,
                          [&](const auto& /*family*/, cuda::AnyPlan& plan) { return unless_empty(std::move(plan)); });
  }
  auto [plan, refusal] = op->family->plan(problem, machine, offer, op->tile);
  if (refusal) check_.fail(Error::Kind::kValue, op->name(), " does not support these arguments: ", refusal(problem));
  return unless_empty(std::move(plan));
}

template <class Problem>
cuda::AnyPlan Launcher::plan_or_fall_back(const Problem& problem, const cuda::Offer& offer,
                                          const Operator<Problem>* op) const {
  cuda::AnyPlan best = plan(problem, offer, op);
  if (!queue_ || offer.bytes != 0 || offer.allows(best->workspace_bytes())) return best;
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    if (!family->info().runs_on(queue_->gpu().sm)) continue;
    auto [other, refusal] = family->plan(problem, cuda::Machine(*queue_), offer, cuda::kBestTile);
    if (refusal || other->workspace_bytes() > 0) continue;
    best = std::move(other);
    break;
  }
  return best;
}

template <class Problem>
std::vector<cuda::AnyPlan> Launcher::candidates(const Problem& problem, void* workspace) const {
  if (!queue_ || problem.is_empty()) return {};
  const cuda::Machine machine(*queue_);
  return with_best_plan(check_, problem, machine, {}, [&](const auto& family, auto& /*plan*/) {
    return family.candidates(problem, machine, workspace);
  });
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define FALCHION_REGISTER(Problem)                                                                                 \
  template struct Operator<Problem>;                                                                               \
  template class Dispatch<Problem>;                                                                                \
  template cuda::AnyPlan Launcher::plan(const Problem&, const cuda::Offer&, const Operator<Problem>*) const;       \
  template cuda::AnyPlan Launcher::plan_or_fall_back(const Problem&, const cuda::Offer&, const Operator<Problem>*) \
      const;                                                                                                       \
  template std::vector<cuda::AnyPlan> Launcher::candidates(const Problem&, void*) const;                           \
  template std::span<const Operator<Problem>> registered_operators()
// NOLINTEND(bugprone-macro-parentheses)

FALCHION_REGISTER(NormParams);
FALCHION_REGISTER(QuantizeProblem);
FALCHION_REGISTER(GemmProblem);

}  // namespace falchion::detail
