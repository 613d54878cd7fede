// The layers that are built on matrix products. Each function that runs one returns 0 when it has. If it needs a larger
// workspace it does nothing, and returns the size.
#include "api/layers.hpp"

#include "api/registry.hpp"
#include "cuda/ops/gemm/tuning.hpp"
#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

template <class Arguments>
int64_t run_or_ask(const Call& call, const Arguments& layer) {
  return LayerCall{call.check(), layer.device}.run_or_ask(layer.problem, layer.workspace, current_stream(layer.device));
}

/// A call of linear whose plans are asked about.
struct TunedCall : LinearArguments {
  Launcher launcher;

  explicit TunedCall(Call& call) : LinearArguments(call), launcher(call.check(), device, current_stream(device)) {}

  [[nodiscard]] std::vector<cuda::AnyPlan> candidates() const {
    return launcher.candidates(problem, workspace ? workspace->data : nullptr);
  }

  /// Reads an index into candidates(), which follows all the options.
  [[nodiscard]] cuda::AnyPlan read_plan(Call& call) const {
    std::vector<cuda::AnyPlan> all = candidates();
    const auto index = call.value<size_t>("plan", "an int");
    call.check().value(index < all.size(), "there are ", all.size(), " plans, but plan ", index, " was asked for");
    return std::move(all[index]);
  }
};

/// x, w, the quantized result, its rounding, and the options.
struct QuantizedLinearCall {
  QuantizedLinearProblem problem;
  Device device;
  Workspace workspace;

  explicit QuantizedLinearCall(Call& call) {
    const AnyOperand x = call.operand("x");
    const AnyOperand w = call.operand("w");
    const QuantizedTensor out = call.quantized();
    const Rounding rounding = parse_rounding(call.check(), call.text("rounding"));
    LinearOptions options = read_linear_options(call);
    options.rounding = rounding;
    problem = linear_problem(x, w, out, options);
    device = out.data.device;
    workspace = options.workspace;
  }
};

}  // namespace

// With offsets it is grouped_linear.
FALCHION_FFI(linear, "linear") { return run_or_ask(call, LinearArguments(call)); }

// Returns linear with this w, which is then read only once. It takes a dense x, out and the options. The caller keeps
// w's tensors alive.
FALCHION_FFI(linear_with_weight, "linear") {
  const auto linear = [w = call.operand("w")](Call& rest) {
    const AnyOperand x = rest.tensor("x");
    const TensorSpan out = rest.tensor("out");
    const LinearOptions options = read_linear_options(rest);
    return LayerCall{rest.check(), out.device}.run_or_ask(linear_problem(x, w, out, options), options.workspace,
                                                          current_stream(out.device));
  };
  return tvm::ffi::Function::FromPacked(
      [linear](tvm::ffi::PackedArgs arguments, Any* result) { *result = answer("linear", linear, arguments); });
}

// Zeroes the rows of `out` that grouped_linear with these offsets does not write.
FALCHION_FFI(clear_ungrouped_rows, "grouped_linear") {
  const TensorSpan offsets = call.indices("offsets");
  const TensorSpan out = call.tensor("out");
  LayerCall{call.check(), out.device}.run(ungrouped_rows(call.check(), offsets, out), current_stream(out.device));
  return {};
}

FALCHION_FFI(linear_into_quantized, "linear") { return run_or_ask(call, QuantizedLinearCall(call)); }

FALCHION_FFI(linear_into_quantized_workspace_bytes, "linear") {
  const QuantizedLinearCall linear(call);
  return LayerCall{call.check(), linear.device}.workspace_bytes(linear.problem);
}

FALCHION_FFI(linear_workspace_bytes, "linear") {
  const LinearArguments linear(call);
  return LayerCall{call.check(), linear.device}.workspace_bytes(linear.problem);
}

FALCHION_FFI(moe, "moe") { return run_or_ask(call, MoeArguments(call)); }

// The name of the plan that runs on a GPU, or of the operator where there is nothing to run. None on the CPU.
FALCHION_FFI(linear_kernel, "linear") {
  const TunedCall linear(call);
  if (!linear.launcher.queue()) return {};
  if (linear.problem.is_empty()) return Dispatch(call.check(), linear.problem, linear.device).ranked({}).at(0).name();
  return linear.launcher.plan(linear.problem, {.can_grow = true})->summary().name;
}

// The name, predicted microseconds and workspace of each plan that tuning may choose, the cost model's choice first.
FALCHION_FFI(linear_plans, "linear") {
  const TunedCall linear(call);
  Array<Any> plans;
  for (const cuda::AnyPlan& plan : linear.candidates()) {
    const cuda::PlanSummary summary = plan->summary();
    plans.push_back(Array<Any>{summary.name, summary.microseconds, plan->workspace_bytes()});
  }
  return plans;
}

FALCHION_FFI(linear_with_plan, "linear") {
  const TunedCall linear(call);
  const cuda::AnyPlan plan = linear.read_plan(call);
  check_workspace_size(call.check(), linear.workspace, plan->workspace_bytes());
  plan->run();
  return {};
}

FALCHION_FFI(keep_plan, "tune") {
  const TunedCall linear(call);
  const cuda::PlanSummary plan = linear.read_plan(call)->summary();
  const cuda::Machine machine(*linear.launcher.queue());
  cuda::Tuning(cuda::Tuning::default_file()).record(machine.name(), plan.shape, plan.tokens, plan.name);
  return {};
}

FALCHION_FFI(tuning_file, "tune") { return cuda::Tuning::default_file().string(); }

}  // namespace falchion::detail::ffi
