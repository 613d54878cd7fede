#include "api/layers.hpp"

#include "api/registry.hpp"
#include "cpu/operators.hpp"

namespace falchion::detail {
namespace {

/// For rows of one level.
int64_t bytes_of_rows(const Rows& rows) { return rows.count * rows.level[0].stride; }

// A layer's own parts come first in its workspace, and its products take turns with the rest.

void place(QuantizedLinearProblem& problem, cuda::WorkspaceParts& parts) {
  problem.product.out.data = problem.quantize.params.dense.data = parts.take(bytes_of_rows(problem.product.out));
}

void place(MoeProblem& problem, cuda::WorkspaceParts& parts) {
  auto& [params, gate_up, rescale, down] = problem;
  const auto integers = [&](int64_t count) { return reinterpret_cast<int32_t*>(parts.take(count * 4)); };
  params.positions = integers(params.slots);
  params.ends = integers(params.experts);
  params.counts = integers(int64_t{params.experts} * params.segments());
  params.starts = integers(int64_t{params.experts} * params.segments());
  const GroupOffsets groups{params.ends, 1, params.experts, params.slots};
  gate_up.groups = down.groups = groups;
  // The second product writes over what the first has finished reading.
  params.gathered.data = params.projected.data = gate_up.a.data.data = down.out.data =
      parts.take(greater(bytes_of_rows(params.gathered), bytes_of_rows(params.projected)));
  gate_up.out.data = down.a.data.data = parts.take(bytes_of_rows(gate_up.out));
  if (params.weights_on_input) {
    gate_up.a.global_scale.data = parts.take(bytes_of_rows(gate_up.a.global_scale));
    params.input_weights = reinterpret_cast<float*>(gate_up.a.global_scale.data);
  }
  if (!rescale) return;
  down.a.data.data = parts.take(bytes_of_rows(down.a.data));
  down.a.global_scale.data = parts.take(bytes_of_rows(down.a.global_scale));
  *rescale = {gate_up.out, down.a.data, reinterpret_cast<float*>(down.a.global_scale.data), groups};
}

/// A layer with its own parts placed: in the workspace on offer, or on the CPU in memory of its own.
template <class Problem>
class Placed {
 public:
  Placed(const Launcher& launcher, Problem given, const cuda::Offer& offer)
      : problem(std::move(given)), offer_(offer), parts_(offer.data) {
    place(problem, parts_);
    if (launcher.queue()) return;
    own_ = std::make_unique_for_overwrite<uint8_t[]>(parts_.bytes_needed());
    offer_ = {own_.get(), parts_.bytes_needed()};
    parts_ = cuda::WorkspaceParts(offer_.data);
    place(problem, parts_);
  }

  [[nodiscard]] cuda::Offer for_products() const { return parts_.rest_of(offer_); }

  /// The size of a workspace that has room for products that need so much, unless this one has.
  [[nodiscard]] std::optional<int64_t> wanted_with(int64_t product_bytes) const {
    cuda::WorkspaceParts all = parts_;
    all.take(product_bytes);
    return all.bytes_needed() > offer_.bytes ? std::optional(all.bytes_needed()) : std::nullopt;
  }

  Problem problem;

 private:
  cuda::Offer offer_;
  cuda::WorkspaceParts parts_;
  std::unique_ptr<uint8_t[]> own_;
};

// Each of these plans a whole layer. If that fits the offer it runs, and returns 0. If not it returns what it needs.

int64_t attempt(const Launcher& launcher, const GemmProblem& problem, const cuda::Offer& offer) {
  const cuda::AnyPlan plan = launcher.plan_or_fall_back(problem, offer);
  if (plan->workspace_bytes() > offer.bytes) return plan->workspace_bytes();
  if (problem.groups && !launcher.queue()) check_offsets(launcher.check(), *problem.groups);
  plan->run();
  return 0;
}

int64_t attempt(const Launcher& launcher, const QuantizedLinearProblem& problem, const cuda::Offer& offer) {
  const Placed layer(launcher, problem, offer);
  const cuda::AnyPlan product = launcher.plan(layer.problem.product, layer.for_products());
  if (const auto wanted = layer.wanted_with(product->workspace_bytes())) return *wanted;
  product->run();
  launcher.plan(layer.problem.quantize)->run();
  return 0;
}

int64_t attempt(const Launcher& launcher, const MoeProblem& problem, const cuda::Offer& offer) {
  if (problem.params.out.count == 0 || problem.params.out.width == 0) return 0;
  const Placed layer(launcher, problem, offer);
  const auto& [params, gate_up, rescale, down] = layer.problem;
  const cuda::AnyPlan first = launcher.plan(gate_up, layer.for_products());
  const cuda::AnyPlan second = launcher.plan(down, layer.for_products());
  if (const auto wanted = layer.wanted_with(greater(first->workspace_bytes(), second->workspace_bytes())))
    return *wanted;
  if (params.slots > 0) {
    if (launcher.queue()) {
      cuda::route_and_multiply(*launcher.queue(), params, first);
    } else {
      cpu::route_tokens(params);
      first->run();
    }
    if (rescale) launcher.run(*rescale, cpu::rescale_rows, cuda::rescale_rows);
    second->run();
  }
  launcher.run(params, cpu::combine_experts, cuda::combine_experts);
  return 0;
}

}  // namespace

template <class Problem>
int64_t LayerCall::workspace_bytes(const Problem& problem) const {
  constexpr cuda::Offer kNothingFits{.bytes = -1, .can_grow = true};
  return device.kind == Device::Kind::kCpu ? 0 : attempt(Launcher(check, device, nullptr), problem, kNothingFits);
}

template <class Problem>
void LayerCall::run(const Problem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const {
  check_workspace_size(check, workspace, attempt(Launcher(check, device, stream), problem, offer_of(workspace, false)));
}

template <class Problem>
int64_t LayerCall::run_or_ask(const Problem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const {
  return attempt(Launcher(check, device, stream), problem, offer_of(workspace, true));
}

void LayerCall::run(const UngroupedRows& rows, Stream stream) const {
  Launcher(check, device, stream).run(rows, cpu::clear_ungrouped_rows, cuda::clear_ungrouped_rows);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define FALCHION_LAYER(Problem)                                                                 \
  template int64_t LayerCall::workspace_bytes(const Problem&) const;                            \
  template void LayerCall::run(const Problem&, const std::optional<TensorSpan>&, Stream) const; \
  template int64_t LayerCall::run_or_ask(const Problem&, const std::optional<TensorSpan>&, Stream) const
// NOLINTEND(bugprone-macro-parentheses)

FALCHION_LAYER(GemmProblem);
FALCHION_LAYER(QuantizedLinearProblem);
FALCHION_LAYER(MoeProblem);

}  // namespace falchion::detail
