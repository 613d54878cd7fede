#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {

RmsNormOptions read_norm_options(Call& call) {
  return {call.optional_tensor("weight"), call.number("eps"), call.number("weight_offset")};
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
