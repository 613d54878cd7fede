// The sizes of workspaces: for one call, and for any number of tokens up to its own.
#include "api/layers.hpp"
#include "core/placeholders.hpp"
#include "core/process.hpp"
#include "core/strides.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion {
namespace {

using detail::AnyOperand;
using detail::Check;

/// In place of a number of tokens, leaves the tensors as they are, of whatever rank.
constexpr int64_t kAllTokens = -1;

template <class Tensor>
Tensor cut(const Tensor& tensor, int64_t tokens) {
  return tokens == kAllTokens ? tensor : detail::first_rows(tensor, tokens);
}

/// A call whose tensors all have addresses. problem_of(tokens) checks it, cut to so many tokens.
template <class ProblemOf>
struct Question {
  detail::LayerCall call;
  AnyOperand x;
  ProblemOf problem_of;

  [[nodiscard]] int64_t bytes(int64_t tokens = kAllTokens) const {
    const detail::DefaultFloatMode mode;
    return call.workspace_bytes(problem_of(cut(x, tokens), tokens));
  }

  /// More tokens may need less: stream-K, passes and FP8 prepasses come and go as the cost model and the tuning file
  /// have it. So no formula stands in for the plans, and each number of tokens is planned.
  [[nodiscard]] int64_t most_bytes() const {
    constexpr int64_t kMostTokens = 1 << 20;
    int64_t most = bytes();
    const int64_t count = detail::token_count(call.check, x);
    call.check.value(count <= kMostTokens, "a workspace is sized for at most 2^20 tokens, but x has ", count);
    if (call.device.kind == Device::Kind::kCpu) return most;
    for (int64_t tokens = 1; tokens < count; ++tokens) most = detail::greater(most, bytes(tokens));
    return most;
  }
};

Device device_of(const TensorSpan& out) { return out.device; }
Device device_of(const QuantizedTensor& out) { return out.data.device; }

template <class Out>
auto ask_linear(const Operand& x, const Operand& w, const Out& out, const LinearOptions& options) {
  detail::Placeholders place;
  const auto problem_of = [w = place(w), out = place(out), options = place(options)](const AnyOperand& x, int64_t m) {
    return detail::linear_problem(x, w, cut(out, m), options);
  };
  return Question<decltype(problem_of)>{{Check("linear"), device_of(out)}, place(x), problem_of};
}

auto ask_grouped_linear(const Operand& x, const Operand& w, const TensorSpan& offsets, const TensorSpan& out,
                        const LinearOptions& options) {
  detail::Placeholders place;
  const auto problem_of = [w = place(w), offsets = place(offsets), out = place(out), options = place(options)](
                              const AnyOperand& x, int64_t m) {
    return detail::grouped_linear_problem(x, w, offsets, cut(out, m), options);
  };
  return Question<decltype(problem_of)>{{Check("grouped_linear"), out.device}, place(x), problem_of};
}

auto ask_moe(const TensorSpan& x, const Operand& gate_up, const Operand& down, const TensorSpan& ids,
             const TensorSpan& weights, const TensorSpan& out, const MoeOptions& options) {
  detail::Placeholders place;
  const auto problem_of = [gate_up = place(gate_up), down = place(down), ids = place(ids), weights = place(weights),
                           out = place(out), options = place(options)](const AnyOperand& x, int64_t m) {
    return detail::moe_problem({std::get<TensorSpan>(x), gate_up, down, cut(ids, m), cut(weights, m), cut(out, m)},
                               options);
  };
  return Question<decltype(problem_of)>{{Check("moe"), x.device}, place(x), problem_of};
}

}  // namespace

int64_t rms_norm_backward_workspace_bytes(const TensorSpan& input) {
  detail::check_dense_input(Check("rms_norm_backward"), {"the input", detail::Placeholders()(input)});
  if (input.device.kind == Device::Kind::kCpu) return 0;
  return detail::cuda::rms_norm_backward_workspace_bytes(detail::rows_of(input), detail::cuda::gpu(input.device.index));
}

int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& out,
                               const LinearOptions& options) {
  return ask_linear(x, w, out, options).bytes();
}

int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const QuantizedTensor& out,
                               const LinearOptions& options) {
  return ask_linear(x, w, out, options).bytes();
}

int64_t max_linear_workspace_bytes(const Operand& x, const Operand& w, const Result& out,
                                   const LinearOptions& options) {
  return std::visit([&](const auto& held) { return ask_linear(x, w, held, options).most_bytes(); }, out);
}

int64_t grouped_linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& offsets,
                                       const TensorSpan& out, const LinearOptions& options) {
  return ask_grouped_linear(x, w, offsets, out, options).bytes();
}

int64_t max_grouped_linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& offsets,
                                           const TensorSpan& out, const LinearOptions& options) {
  return ask_grouped_linear(x, w, offsets, out, options).most_bytes();
}

int64_t moe_workspace_bytes(const TensorSpan& x, const Operand& gate_up, const Operand& down,
                            const TensorSpan& expert_ids, const TensorSpan& expert_weights, const TensorSpan& out,
                            const MoeOptions& options) {
  return ask_moe(x, gate_up, down, expert_ids, expert_weights, out, options).bytes();
}

int64_t max_moe_workspace_bytes(const TensorSpan& x, const Operand& gate_up, const Operand& down,
                                const TensorSpan& expert_ids, const TensorSpan& expert_weights, const TensorSpan& out,
                                const MoeOptions& options) {
  return ask_moe(x, gate_up, down, expert_ids, expert_weights, out, options).most_bytes();
}

}  // namespace falchion
