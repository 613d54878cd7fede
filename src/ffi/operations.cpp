// The norms and the changes of representation. Python allocates every result, and asks here for its shape.
#include "api/registry.hpp"
#include "core/strides.hpp"
#include "cpu/operators.hpp"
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

// The shape, the format and the layout's version, which may be left out if the format is not an integer one.
FALCHION_FFI(packed_bytes, "pack") {
  const Dims shape = call.shape();
  const Format format = call.format();
  if (!call.has_more()) return packed_bytes(call.check(), shape, format);
  const int version = call.value<int>("the layout", "an int");
  return packed_bytes(packed_layout(call.check(), PackedWeight{{}, shape, format, {}, version}), shape);
}

FALCHION_FFI(pack, "pack") {
  const QuantizedTensor q = call.quantized();
  const TensorSpan buffer = call.tensor("buffer");
  falchion::pack(q, buffer, {call.optional_indices("columns")}, current_stream(q.data.device));
  return {};
}

// The operation, the tensor's shape and format, and its columns on the host.
FALCHION_FFI(check_columns, "pack") {
  const std::string operation = call.text("the operation");
  call.rename(operation);
  const Dims shape = call.shape();
  const Format format = call.format();
  const TensorSpan columns = call.indices("columns");
  call.check().value(columns.device == Device::cpu(), "columns can be checked only on the CPU");
  check_columns(call.check(), shape, format, columns);
  check_permutations(call.check(), columns);
  return {};
}

FALCHION_FFI(column_order, "unpack") {
  const std::optional<TensorSpan> order = column_order(call.packed());
  const TensorSpan out = call.tensor("the result");
  if (!order) call.check().fail(Error::Kind::kValue, "w has no order of columns");
  call.check().writable({"the result", out}, {"w", *order});
  call.check().shape({"the result", out}, order->shape);
  call.check().type(out.dtype == DType::kInt32, "the result must be int32, but is ", out.dtype);
  Launcher(call.check(), out.device, current_stream(out.device))
      .run(CopyParams{rows_of(*order), rows_of(out)}, cpu::copy, cuda::copy);
  return {};
}

FALCHION_FFI(unpack, "unpack") {
  const PackedWeight w = call.packed();
  falchion::unpack(w, call.quantized(), current_stream(w.buffer.device));
  return {};
}

}  // namespace falchion::detail::ffi
