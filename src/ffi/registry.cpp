// The registry, as falchion.operators calls it. An operator is an operation's name and an index into its list.
#include "api/registry.hpp"

#include <algorithm>

#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

template <class Visit>
Any with_arguments_type(const std::string& operation, const Visit& visit) {
  if (operation == "rms_norm") return visit.template operator()<NormArguments>();
  if (operation == "quantize") return visit.template operator()<QuantizeArguments>();
  if (operation == "grouped_gemm") return visit.template operator()<GroupedGemmArguments>();
  return visit.template operator()<GemmArguments>();
}

/// Reads an operation's name and its arguments, checks them, and calls visit(dispatch, operators).
template <class Visit>
Any with_dispatch(Call& call, const std::optional<TensorSpan>& workspace, const Visit& visit) {
  return with_arguments_type(call.text("the operation"), [&]<class Arguments>() -> Any {
    call.rename(Arguments::kOperation);
    const Arguments arguments(call);
    const auto problem = arguments.problem(workspace);
    using Problem = std::remove_const_t<decltype(problem)>;
    return visit(Dispatch(call.check(), problem, arguments.device()), registered_operators<Problem>());
  });
}

std::optional<int> target_of(Call& call) { return call.optional<int>("the target", "an int"); }

}  // namespace

// Each operator's name, lowest compute capability or None, whether later ones run it too, instruction and tile.
FALCHION_FFI(operators, "operators") {
  return with_arguments_type(call.text("the operation"), []<class Arguments>() -> Any {
    Array<Any> all;
    for (const auto& op : registered_operators<decltype(std::declval<Arguments>().problem({}))>()) {
      const cuda::FamilyInfo info = op.family ? op.family->info() : cuda::FamilyInfo{};
      const auto [rows, columns] = info.tiles[op.tile];
      all.push_back(Array<Any>{op.name(), op.family ? Any(info.sm) : Any(), info.later_too,
                               std::string(info.instruction), Shape{rows, columns}});
    }
    return all;
  });
}

FALCHION_FFI(check_arguments, "operators") {
  return with_dispatch(call, {}, [](const auto&, auto) { return Any(); });
}

FALCHION_FFI(rank_operators, "operators") {
  const std::optional<int> target = target_of(call);
  return with_dispatch(call, {}, [&](const auto& dispatch, auto operators) {
    std::vector<int64_t> indices;
    for (const auto& op : dispatch.ranked(target))
      indices.push_back(std::ranges::find(operators, op) - operators.begin());
    return Shape(indices);
  });
}

FALCHION_FFI(operator_obstacle, "operators") {
  const auto index = call.value<size_t>("the operator", "an int");
  const std::optional<int> target = target_of(call);
  return with_dispatch(call, {}, [&](const auto& dispatch, auto operators) {
    const std::optional<std::string> obstacle = dispatch.obstacle(operators[index], target);
    return obstacle ? Any(*obstacle) : Any();
  });
}

FALCHION_FFI(operator_workspace_bytes, "operators") {
  const auto index = call.value<size_t>("the operator", "an int");
  return with_dispatch(
      call, {}, [&](const auto& dispatch, auto operators) { return dispatch.workspace_bytes(operators[index]); });
}

FALCHION_FFI(compile_operator, "operators") {
  const auto index = call.value<size_t>("the operator", "an int");
  const int target = call.value<int>("the target", "an int");
  return with_dispatch(call, {}, [&](const auto& dispatch, auto operators) {
    Array<String> names;
    for (const std::string& name : dispatch.compile(operators[index], target)) names.push_back(name);
    return names;
  });
}

// Returns 0 when it has run. If it is fastest with a workspace and has none it does nothing, and returns the size.
FALCHION_FFI(run_operator, "operators") {
  const auto index = call.value<size_t>("the operator", "an int");
  const std::optional<int64_t> stream = call.optional<int64_t>("stream", "an int");
  const std::optional<TensorSpan> workspace = call.optional_tensor("workspace");
  return with_dispatch(call, workspace, [&](const auto& dispatch, auto operators) -> int64_t {
    const auto& op = operators[index];
    if (const auto cause = dispatch.wrong_device(op, {})) {
      call.check().fail(Error::Kind::kValue, op.name(), " does not support these arguments: ", *cause);
    }
    const Device device = dispatch.device();
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has the handle only as a number
    const Launcher launcher(call.check(), device, stream ? reinterpret_cast<Stream>(*stream) : current_stream(device));
    const cuda::AnyPlan plan = launcher.plan_or_fall_back(dispatch.problem(), offer_of(workspace, !workspace), &op);
    if (plan->workspace_bytes() > 0 && !workspace) return plan->workspace_bytes();
    check_workspace_size(call.check(), workspace, plan->workspace_bytes());
    plan->run();
    return 0;
  });
}

FALCHION_FFI(check_epilogue, "EpilogueArguments") {
  if (const auto source = read_epilogue(call)) check_structure(call.check(), *source);
  return {};
}

FALCHION_FFI(scale_count, "numel_scale") {
  const Dims shape = call.shape();
  const Dims block = call.shape();
  return scale_count(call.check(), shape, block, call.flag("swizzled"));
}

// tvm-ffi 0.1.11 does not show a tensor's address to Python.
FALCHION_FFI(address_of, "TensorWrapper") {
  const DLTensor& tensor = *call.value<DLTensor*>("the tensor", "a tensor");
  return reinterpret_cast<int64_t>(static_cast<char*>(tensor.data) + tensor.byte_offset);
}

// The shape and strides of a tensor of packed 4-bit codes, counted in codes.
FALCHION_FFI(in_elements, "TensorWrapper") {
  const TensorSpan tensor = in_elements(call.check(), {"the tensor", call.tensor("the tensor")});
  return Array<Any>{to_python(tensor.shape), to_python(tensor.strides)};
}

}  // namespace falchion::detail::ffi
