// The operations, as python/falchion calls them. Python allocates every result, and asks here for its shape.
#include "api/linear.hpp"
#include "core/quantized.hpp"
#include "ffi/call.hpp"

namespace falchion::detail::ffi {
namespace {

struct NormArguments {
  TensorSpan x;
  TensorSpan out;
  RmsNormOptions options;

  explicit NormArguments(Call& call)
      : x(call.tensor("x")),
        out(call.tensor("out")),
        options{call.optional_tensor("weight"), call.number("eps"), call.number("weight_offset")} {}
};

struct LinearArguments {
  TensorSpan x;
  Weight w;
  TensorSpan out;
  LinearOptions options;

  explicit LinearArguments(Call& call)
      : x(call.tensor("x")),
        w(call.weight()),
        out(call.tensor("out")),
        options{call.optional_tensor("bias"), call.optional_tensor("workspace")} {}

  [[nodiscard]] LinearCall checked() const { return {x, w, out, options}; }
};

}  // namespace

FALCHION_FFI(rms_norm, "rms_norm") {
  const NormArguments a(call);
  falchion::rms_norm(a.x, a.out, a.options, current_stream(a.x.device));
  return {};
}

FALCHION_FFI(rms_norm_kernel, "rms_norm") {
  const NormArguments a(call);
  const NormParams params = rms_norm_problem(a.x, a.out, a.options);
  if (a.x.device.kind == Device::Kind::kCpu) return {};
  return String(cuda::rms_norm_kernel_name(cuda::Queue(a.x.device.index, nullptr), params));
}

// The shape and type of the data, then those of the scales.
FALCHION_FFI(quantized_storage, "quantize") {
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
  const TensorSpan x = call.tensor("x");
  const QuantizedTensor out = call.quantized();
  const QuantizeOptions options{parse_rounding(call.check(), call.text("rounding")), call.flag("global_scale_given")};
  falchion::quantize(x, out, options, current_stream(x.device));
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
  const LinearArguments a(call);
  const LinearCall checked = a.checked();
  if (const int64_t needed = checked.workspace_bytes(); needed > checked.workspace_bytes_given()) return needed;
  checked.run(current_stream(a.x.device));
  return 0;
}

// The name and predicted microseconds of each plan, the usual one first.
FALCHION_FFI(linear_plans, "linear") {
  Array<Any> plans;
  for (const cuda::GemmPlan& plan : LinearArguments(call).checked().plans()) {
    plans.push_back(Array<Any>{plan.name(), plan.microseconds});
  }
  return plans;
}

// Runs the plan at an index of linear_plans().
FALCHION_FFI(linear_with_plan, "linear") {
  const LinearArguments a(call);
  const LinearCall checked = a.checked();
  const std::vector<cuda::GemmPlan> plans = checked.plans();
  const auto index = call.value<size_t>("plan", "an int");
  call.check().value(index < plans.size(), "there are ", plans.size(), " plans, but plan ", index, " was asked for");
  checked.run(current_stream(a.x.device), &plans[index]);
  return {};
}

}  // namespace falchion::detail::ffi
