#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {

RmsNormOptions read_norm_options(Call& call) {
  return {call.optional_tensor("weight"), call.number("eps"), call.number("weight_offset")};
}

Activation read_activation(Call& call) {
  const std::optional<String> name = call.optional<String>("activation", "a str or None");
  return name ? parse_activation(call.check(), {name->data(), name->size()}) : Activation::kNone;
}

LinearOptions read_linear_options(Call& call) {
  LinearOptions options{call.optional_tensor("bias")};
  if (!call.has_more()) return options;
  options.activation = read_activation(call);
  options.precision = parse_precision(call.check(), call.text("precision"));
  options.batch_invariant = call.flag("batch_invariant");
  options.workspace = call.optional_tensor("workspace");
  return options;
}

LinearArguments::LinearArguments(Call& call) {
  std::optional<TensorSpan> offsets;
  if (!call.skip_none()) {
    call.rename("grouped_linear");
    offsets = call.indices("offsets");
  }
  const AnyOperand x = call.operand("x");
  const AnyOperand w = call.operand("w");
  const TensorSpan out = call.tensor("out");
  const LinearOptions options = read_linear_options(call);
  problem = offsets ? grouped_linear_problem(x, w, *offsets, out, options) : linear_problem(x, w, out, options);
  device = out.device;
  workspace = options.workspace;
}

MoeArguments::MoeArguments(Call& call) {
  const TensorSpan x = call.tensor("x");
  const AnyOperand gate_up = call.operand("gate_up");
  const AnyOperand down = call.operand("down");
  const TensorSpan ids = call.indices("expert_ids");
  const TensorSpan weights = call.tensor("expert_weights");
  const TensorSpan out = call.tensor("the result");
  MoeOptions options{read_activation(call), call.optional_tensor("gate_up_bias"), call.optional_tensor("down_bias")};
  options.precision = parse_precision(call.check(), call.text("precision"));
  options.swiglu_limit = call.number("swiglu_limit");
  options.weights_on_input = call.flag("weights_on_input");
  options.batch_invariant = call.flag("batch_invariant");
  options.workspace = call.optional_tensor("workspace");
  problem = moe_problem({x, gate_up, down, ids, weights, out}, options);
  device = x.device;
  workspace = options.workspace;
}

NormArguments::NormArguments(Call& call)
    : x(call.tensor("x")),
      options(read_norm_options(call)),
      residual(call.optional_tensor("residual")),
      total(call.optional_tensor("total")) {
  call.check().type(residual.has_value() == total.has_value(),
                    "residual and total must both be tensors, or both be None");
  const AnyOperand result = call.operand("out");
  if (const auto* dense = std::get_if<TensorSpan>(&result)) {
    out = *dense;
  } else {
    quantized = as_quantized(call.check(), "out", result);
    options.rounding = parse_rounding(call.check(), call.text("rounding"));
  }
}

std::optional<EpilogueSource> read_epilogue(Call& call) {
  const auto nodes = call.optional<Array<Array<Any>>>("the epilogue", "a list of nodes");
  if (!nodes) return std::nullopt;
  EpilogueSource source;
  for (const Array<Any>& node : *nodes) {
    const auto inputs = node[2].cast<Shape>();
    source.nodes.push_back(
        {node[0].cast<String>(), node[1].cast<int>(), {inputs.begin(), inputs.end()}, node[3].cast<int>()});
    if (const auto axes = node[4].try_cast<Shape>())
      source.nodes.back().axes = Dims(std::span(axes->data(), axes->size()));
  }
  for (const String& name : call.value<Array<String>>("the operands' names", "a list of str")) {
    source.operands.push_back({name, call.tensor_or_number(std::string(name))});
  }
  return source;
}

}  // namespace falchion::detail::ffi
