#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {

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
