#include "api/layers.hpp"

#include "api/registry.hpp"
#include "cpu/operators.hpp"

namespace falchion::detail {
namespace {

bool on_cpu(const LayerCall& call) { return call.device.kind == Device::Kind::kCpu; }

/// For rows of one level.
int64_t bytes_of_rows(const Rows& rows) { return rows.count * rows.level[0].stride; }

/// A layer's own parts of a workspace have been handed out, and its products have the rest.
struct Placed {
  TensorSpan for_products;
  int64_t total_bytes;
};

Placed with_rest(const LayerCall& call, cuda::WorkspaceParts& parts, int64_t bytes) {
  const uint8_t* const rest = parts.take(bytes);
  return {TensorSpan::contiguous(rest, DType::kUint8, {bytes}, call.device), parts.bytes_needed()};
}

// Over a null workspace these only count.

Placed place(const LayerCall& call, QuantizedLinearProblem& problem, void* workspace) {
  cuda::WorkspaceParts parts(workspace);
  problem.product.out.data = problem.quantize.params.dense.data = parts.take(bytes_of_rows(problem.product.out));
  return with_rest(call, parts, call.workspace_bytes(problem.product));
}

Placed place(const LayerCall& call, MoeProblem& problem, void* workspace) {
  auto& [params, gate_up, down] = problem;
  cuda::WorkspaceParts parts(workspace);
  const auto integers = [&](int64_t count) { return reinterpret_cast<int32_t*>(parts.take(count * 4)); };
  params.positions = integers(params.slots);
  params.ends = integers(params.experts);
  params.counts = integers(int64_t{params.experts} * params.segments());
  for (GemmProblem* product : {&gate_up, &down}) {
    product->groups = GroupOffsets{params.ends, 1, params.experts, params.slots};
  }
  // The second product writes over what the first has finished reading.
  params.gathered.data = params.projected.data = gate_up.a.data.data = down.out.data =
      parts.take(greater(bytes_of_rows(params.gathered), bytes_of_rows(params.projected)));
  gate_up.out.data = down.a.data.data = parts.take(bytes_of_rows(gate_up.out));
  return with_rest(call, parts, greater(call.workspace_bytes(gate_up), call.workspace_bytes(down)));
}

/// Places the problem in the caller's workspace, or on the CPU in `own`, and returns what is left for its products.
template <class Problem>
TensorSpan settle(const LayerCall& call, Problem& problem, const std::optional<TensorSpan>& workspace,
                  std::unique_ptr<uint8_t[]>& own) {
  const int64_t needed = place(call, problem, nullptr).total_bytes;
  if (on_cpu(call)) {
    own = std::make_unique_for_overwrite<uint8_t[]>(needed);
    return place(call, problem, own.get()).for_products;
  }
  check_workspace_size(call.check, workspace, needed);
  return place(call, problem, workspace ? workspace->data : nullptr).for_products;
}

/// A product's best operator, which may run faster with a workspace that it can do without.
class BestProduct {
 public:
  BestProduct(const LayerCall& call, const GemmProblem& problem)
      : call_(call), problem_(problem), dispatch_(call.check, problem, call.device), best_(dispatch_.best()) {
    if (call.may_stream && best_.family == &cuda::hopper_gemm_family() && !problem.is_empty()) {
      plan_ = cuda::plan_given_workspace(call.device.index, problem);
    }
    bytes_ = plan_ ? cuda::hopper_plan_workspace_bytes(problem, *plan_) : dispatch_.workspace_bytes(best_);
  }

  [[nodiscard]] int64_t workspace_bytes() const { return bytes_; }

  void run(const std::optional<TensorSpan>& workspace, Stream stream) const {
    if (problem_.groups && on_cpu(call_)) check_offsets(call_.check, *problem_.groups);
    if (bytes_in(workspace) < bytes_) return dispatch_.run(best_, workspace, stream);
    void* const data = workspace ? workspace->data : nullptr;
    if (!plan_) return dispatch_.launch(best_, data, stream);
    cuda::run_hopper_plan(cuda::Queue(call_.device.index, stream), problem_, *plan_, data);
  }

 private:
  const LayerCall& call_;
  const GemmProblem& problem_;
  Dispatch<GemmProblem> dispatch_;
  Operator<GemmProblem> best_;
  std::optional<cuda::GemmPlan> plan_;
  int64_t bytes_;
};

}  // namespace

int64_t LayerCall::workspace_bytes(const GemmProblem& problem) const {
  return BestProduct(*this, problem).workspace_bytes();
}

int64_t LayerCall::run_or_ask(const GemmProblem& problem, const std::optional<TensorSpan>& workspace,
                              Stream stream) const {
  const BestProduct best(*this, problem);
  if (best.workspace_bytes() > bytes_in(workspace)) return best.workspace_bytes();
  best.run(workspace, stream);
  return 0;
}

int64_t LayerCall::workspace_bytes(QuantizedLinearProblem problem) const {
  return on_cpu(*this) ? 0 : place(*this, problem, nullptr).total_bytes;
}

int64_t LayerCall::workspace_bytes(MoeProblem problem) const {
  return on_cpu(*this) ? 0 : place(*this, problem, nullptr).total_bytes;
}

void LayerCall::run(const GemmProblem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const {
  BestProduct(*this, problem).run(workspace, stream);
}

void LayerCall::run(QuantizedLinearProblem problem, const std::optional<TensorSpan>& workspace, Stream stream) const {
  if (may_stream && bytes_in(workspace) < workspace_bytes(problem)) {
    return LayerCall{check, device, false}.run(std::move(problem), workspace, stream);
  }
  std::unique_ptr<uint8_t[]> own;
  const TensorSpan rest = settle(*this, problem, workspace, own);
  run(problem.product, rest, stream);
  const Dispatch dispatch(check, problem.quantize, device);
  dispatch.run(dispatch.best(), {}, stream);
}

void LayerCall::run(MoeProblem problem, const std::optional<TensorSpan>& workspace, Stream stream) const {
  const MoeParams& params = problem.params;
  if (params.out.count == 0 || params.out.width == 0) return;
  std::unique_ptr<uint8_t[]> own;
  const TensorSpan rest = settle(*this, problem, workspace, own);
  const auto step = [&](void (*cpu_step)(const MoeParams&), void (*gpu_step)(const cuda::Queue&, const MoeParams&)) {
    on_cpu(*this) ? cpu_step(params) : gpu_step(cuda::Queue(device.index, stream), params);
  };
  if (params.slots > 0) {
    step(cpu::route_tokens, cuda::route_tokens);
    run(problem.gate_up, rest, stream);
    run(problem.down, rest, stream);
  }
  step(cpu::combine_experts, cuda::combine_experts);
}

void LayerCall::run(const UngroupedRows& rows, Stream stream) const {
  if (on_cpu(*this)) return cpu::clear_ungrouped_rows(rows);
  cuda::clear_ungrouped_rows(cuda::Queue(device.index, stream), rows);
}

}  // namespace falchion::detail
