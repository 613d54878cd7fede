#pragma once

#include "core/check.hpp"
#include "cpu/operators.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail {

/// A call of linear() whose arguments have been checked, so that asking about it and running it check them once.
class LinearCall {
 public:
  LinearCall(const TensorSpan& x, const Weight& w, const TensorSpan& out, const LinearOptions& options)
      : problem_(linear_problem(x, w, out, options)), device_(x.device), workspace_(options.workspace) {}

  [[nodiscard]] int64_t workspace_bytes() const { return on_cpu() ? 0 : cuda::linear_workspace_bytes(problem_); }

  [[nodiscard]] int64_t workspace_bytes_given() const {
    return workspace_ ? workspace_->shape.product() * bytes_of(workspace_->dtype) : 0;
  }

  /// The GPU's ways to run it, the usual one first. The CPU has none to choose from.
  [[nodiscard]] std::vector<cuda::GemmPlan> plans() const {
    if (on_cpu()) return {};
    return cuda::linear_plans(cuda::Queue(device_.index, nullptr), problem_);
  }

  void run(Stream stream, const cuda::GemmPlan* plan = nullptr) const {
    if (on_cpu()) return cpu::linear(problem_);
    const int64_t needed = workspace_bytes();
    Check("linear").value(workspace_bytes_given() >= needed, "these arguments need a workspace of ", needed,
                          " bytes, but it has ", workspace_bytes_given());
    cuda::linear(cuda::Queue(device_.index, stream), problem_, workspace_ ? workspace_->data : nullptr, plan);
  }

 private:
  [[nodiscard]] bool on_cpu() const { return device_.kind == Device::Kind::kCpu; }

  LinearProblem problem_;
  Device device_;
  std::optional<TensorSpan> workspace_;
};

}  // namespace falchion::detail
