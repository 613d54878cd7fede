// The layers that are built on matrix products. Each function that runs one returns 0 when it has. If it needs a larger
// workspace it does nothing, and returns the size.
#include "api/layers.hpp"

#include "api/registry.hpp"
#include "cuda/ops/gemm/sm90/planner.hpp"
#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

template <class Problem>
int64_t run_or_ask(const LayerCall& layer, const Problem& problem, const Workspace& workspace) {
  if (const int64_t needed = layer.workspace_bytes(problem); needed > bytes_in(workspace)) return needed;
  layer.run(problem, workspace, current_stream(layer.device));
  return 0;
}

struct LinearCall : LinearArguments {
  Check check;

  explicit LinearCall(Call& call) : LinearArguments(call), check(call.check()) {}

  [[nodiscard]] Dispatch<GemmProblem> dispatch() const { return {check, problem, device}; }

  [[nodiscard]] bool has_plans() const {
    return !problem.is_empty() && dispatch().best().family == &cuda::hopper_gemm_family();
  }
  [[nodiscard]] cuda::Planner& planner() const { return cuda::Planner::of(cuda::Queue(device.index, nullptr)); }

  /// The cost model's choice first.
  [[nodiscard]] std::vector<cuda::GemmPlan> plans() const {
    return has_plans() ? cuda::rank_plans(cuda::hopper_shape(problem), planner().machine())
                       : std::vector<cuda::GemmPlan>();
  }

  /// Reads an index into plans(), which follows all the options.
  [[nodiscard]] cuda::GemmPlan read_plan(Call& call) const {
    const std::vector<cuda::GemmPlan> all = plans();
    const auto index = call.value<size_t>("plan", "an int");
    check.value(index < all.size(), "there are ", all.size(), " plans, but plan ", index, " was asked for");
    return all[index];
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
FALCHION_FFI(linear, "linear") {
  const LinearCall linear(call);
  return LayerCall{linear.check, linear.device}.run_or_ask(linear.problem, linear.workspace,
                                                           current_stream(linear.device));
}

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

FALCHION_FFI(linear_into_quantized, "linear") {
  const QuantizedLinearCall linear(call);
  return run_or_ask({call.check(), linear.device}, linear.problem, linear.workspace);
}

FALCHION_FFI(linear_into_quantized_workspace_bytes, "linear") {
  const QuantizedLinearCall linear(call);
  return LayerCall{call.check(), linear.device}.workspace_bytes(linear.problem);
}

FALCHION_FFI(moe, "moe") {
  const MoeArguments moe(call);
  return run_or_ask({call.check(), moe.device}, moe.problem, moe.workspace);
}

// The Hopper plan or the other GPU operator that runs, or None on the CPU.
FALCHION_FFI(linear_kernel, "linear") {
  const LinearCall linear(call);
  if (linear.has_plans()) return linear.planner().best(cuda::hopper_shape(linear.problem), {}).name();
  const Operator op = linear.dispatch().ranked({}).at(0);
  return op.family ? Any(op.name()) : Any();
}

// The name, predicted microseconds and workspace of each Hopper plan, the cost model's choice first.
FALCHION_FFI(linear_plans, "linear") {
  const LinearCall linear(call);
  Array<Any> plans;
  for (const cuda::GemmPlan& plan : linear.plans()) {
    plans.push_back(
        Array<Any>{plan.name(), plan.microseconds, cuda::hopper_plan_workspace_bytes(linear.problem, plan)});
  }
  return plans;
}

FALCHION_FFI(linear_workspace_bytes, "linear") {
  const LinearCall linear(call);
  return LayerCall{linear.check, linear.device}.workspace_bytes(linear.problem);
}

FALCHION_FFI(linear_with_plan, "linear") {
  const LinearCall linear(call);
  const cuda::GemmPlan plan = linear.read_plan(call);
  check_workspace_size(linear.check, linear.workspace, cuda::hopper_plan_workspace_bytes(linear.problem, plan));
  cuda::run_hopper_plan(cuda::Queue(linear.device.index, current_stream(linear.device)), linear.problem, plan,
                        linear.workspace ? linear.workspace->data : nullptr);
  return {};
}

FALCHION_FFI(keep_plan, "tune") {
  const LinearCall linear(call);
  const std::string plan = linear.read_plan(call).name();
  const cuda::GemmShape shape = cuda::hopper_shape(linear.problem);
  cuda::Tuning(cuda::Tuning::default_file()).record(cuda::gpu(linear.device.index).name, shape.name(), shape.m, plan);
  return {};
}

FALCHION_FFI(tuning_file, "tune") { return cuda::Tuning::default_file().string(); }

}  // namespace falchion::detail::ffi
