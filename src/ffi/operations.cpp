// The operations, as python/falchion calls them. Python allocates every result, and asks here for its shape.
#include "api/registry.hpp"
#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

struct LinearCall {
  GemmProblem problem;
  Device device;
  LinearOptions options;

  explicit LinearCall(Call& call) {
    const AnyOperand x = call.operand("x");
    const AnyOperand w = call.operand("w");
    const TensorSpan out = call.tensor("out");
    options = {call.optional_tensor("bias"), call.optional_tensor("workspace")};
    problem = linear_problem(x, w, out, options);
    device = out.device;
  }

  [[nodiscard]] Dispatch<GemmProblem> dispatch() const { return {Check("linear"), problem, device}; }

  [[nodiscard]] std::vector<cuda::GemmPlan> plans() const {
    if (problem.is_empty() || dispatch().best().family != &cuda::hopper_gemm_family()) return {};
    return cuda::hopper_plans(cuda::Queue(device.index, nullptr), problem);
  }
};

Any run_norm(Call& call) {
  const NormArguments arguments(call);
  const NormParams params = arguments.problem({});
  const Dispatch dispatch(call.check(), params, arguments.device());
  dispatch.run(dispatch.best(), {}, current_stream(arguments.device()));
  return {};
}

}  // namespace

FALCHION_FFI(rms_norm, "rms_norm") { return run_norm(call); }

FALCHION_FFI(add_rms_norm, "add_rms_norm") { return run_norm(call); }

FALCHION_FFI(rms_norm_backward_workspace_bytes, "rms_norm_backward") {
  return rms_norm_backward_workspace_bytes(call.tensor("the input"));
}

// For both norms: without d_total and a residual they are the same.
FALCHION_FFI(rms_norm_backward, "rms_norm_backward") {
  const TensorSpan input = call.tensor("the input");
  const RmsNormOptions options = read_norm_options(call);
  const TensorSpan d_out = call.tensor("d_out");
  const std::optional<TensorSpan> d_total = call.optional_tensor("d_total");
  const NormGradients gradients{call.tensor("d_x"), call.optional_tensor("d_residual"),
                                call.optional_tensor("d_weight"), call.optional_tensor("workspace")};
  add_rms_norm_backward(input, d_out, d_total, gradients, options, current_stream(input.device));
  return {};
}

FALCHION_FFI(rms_norm_kernel, "rms_norm") {
  const NormArguments a(call);
  const NormParams params = a.problem({});
  if (a.device().kind == Device::Kind::kCpu) return {};
  return String(cuda::rms_norm_family().kernels(params, 0, cuda::gpu(a.device().index).sm).front().name);
}

// The shape and type of the data, then those of the scales.
FALCHION_FFI(quantized_storage, "quantize") {
  const std::string operation = call.text("the operation");
  call.rename(operation);
  const Dims shape = call.shape();
  const Format format = call.format();
  const QuantizedShapes shapes = quantized_shapes(call.check(), shape, format, call.flag("swizzled"));
  const FormatInfo info = info_of(format);
  // Frameworks can do little with a 4-bit type, and checkpoints store bytes.
  const DType data = info.elements_per_byte() > 1 ? DType::kUint8 : info.element;
  return Array<Any>{to_python(shapes.data), std::string(name_of(data)), to_python(shapes.scale),
                    std::string(name_of(info.scale))};
}

FALCHION_FFI(has_global_scale, "quantize") { return info_of(call.format()).has_global_scale; }

// Checks a quantized tensor, and returns its logical shape.
FALCHION_FFI(quantized_shape, "QuantizedTensor") {
  const QuantizedTensor q = call.quantized();
  checked_rows(call.check(), q, {"data", q.data});
  return to_python(q.shape());
}

FALCHION_FFI(quantize, "quantize") {
  const QuantizeArguments a(call);
  falchion::quantize(a.x, a.out, a.options, current_stream(a.device()));
  return {};
}

FALCHION_FFI(dequantize, "dequantize") {
  const QuantizedTensor q = call.quantized();
  falchion::dequantize(q, call.tensor("the result"), current_stream(q.data.device));
  return {};
}

FALCHION_FFI(packed_bytes, "pack") {
  const Dims shape = call.shape();
  return packed_bytes(call.check(), shape, call.format());
}

// Returns the layout version.
FALCHION_FFI(pack, "pack") {
  const QuantizedTensor q = call.quantized();
  return falchion::pack(q, call.tensor("buffer"), current_stream(q.data.device)).layout_version;
}

FALCHION_FFI(unpack, "unpack") {
  const PackedWeight w = call.packed();
  falchion::unpack(w, call.quantized(), current_stream(w.buffer.device));
  return {};
}

// Returns 0 when it has run. If it needs a larger workspace it does nothing, and returns the size.
FALCHION_FFI(linear, "linear") {
  const LinearCall linear(call);
  const Dispatch dispatch = linear.dispatch();
  const Operator op = dispatch.best();
  if (const int64_t needed = dispatch.workspace_bytes(op); needed > bytes_in(linear.options.workspace)) return needed;
  dispatch.run(op, linear.options.workspace, current_stream(linear.device));
  return 0;
}

// The Hopper plan or the other GPU operator that runs, or None on the CPU.
FALCHION_FFI(linear_kernel, "linear") {
  const LinearCall linear(call);
  if (const std::vector<cuda::GemmPlan> plans = linear.plans(); !plans.empty()) return plans.front().name();
  const Operator op = linear.dispatch().ranked({}).at(0);
  return op.family ? Any(op.name()) : Any();
}

// The name and predicted microseconds of each Hopper plan, the usual one first.
FALCHION_FFI(linear_plans, "linear") {
  Array<Any> plans;
  for (const cuda::GemmPlan& plan : LinearCall(call).plans())
    plans.push_back(Array<Any>{plan.name(), plan.microseconds});
  return plans;
}

// Runs the plan at an index of linear_plans().
FALCHION_FFI(linear_with_plan, "linear") {
  const LinearCall linear(call);
  const std::vector<cuda::GemmPlan> plans = linear.plans();
  const auto index = call.value<size_t>("plan", "an int");
  call.check().value(index < plans.size(), "there are ", plans.size(), " plans, but plan ", index, " was asked for");
  call.check().value(cuda::hopper_gemm_family().workspace_bytes(linear.problem, 0) == 0, "a plan takes no workspace");
  cuda::run_hopper_plan(cuda::Queue(linear.device.index, current_stream(linear.device)), linear.problem, plans[index], nullptr);
  return {};
}

}  // namespace falchion::detail::ffi
