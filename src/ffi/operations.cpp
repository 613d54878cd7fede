// The norms and the changes of representation. Python allocates every result, and asks here for its shape.
#include "api/registry.hpp"
#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

Any run_norm(Call& call) {
  const NormArguments arguments(call);
  const NormParams params = arguments.problem({});
  Launcher(call.check(), arguments.device(), current_stream(arguments.device())).plan(params)->run();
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

// Those of the data and of the scales.
FALCHION_FFI(quantized_shapes, "quantize") {
  const std::string operation = call.text("the operation");
  call.rename(operation);
  const Dims shape = call.shape();
  const Format format = call.format();
  const QuantizedShapes shapes = quantized_shapes(call.check(), shape, format, call.flag("swizzled"));
  return Array<Shape>{to_python(shapes.data), to_python(shapes.scale)};
}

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

FALCHION_FFI(pack, "pack") {
  const QuantizedTensor q = call.quantized();
  falchion::pack(q, call.tensor("buffer"), current_stream(q.data.device));
  return {};
}

FALCHION_FFI(unpack, "unpack") {
  const PackedWeight w = call.packed();
  falchion::unpack(w, call.quantized(), current_stream(w.buffer.device));
  return {};
}

}  // namespace falchion::detail::ffi
