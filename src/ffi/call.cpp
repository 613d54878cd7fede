#include "ffi/call.hpp"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "core/quantized.hpp"

namespace falchion::detail::ffi {
namespace {

constexpr std::pair<DType, DLDataType> kDlpackTypes[] = {
    {DType::kBFloat16, {kDLBfloat, 16, 1}},
    {DType::kUint8, {kDLUInt, 8, 1}},
    {DType::kFloat32, {kDLFloat, 32, 1}},
    {DType::kFloat16, {kDLFloat, 16, 1}},
    {DType::kFloat8E4M3FN, {kDLFloat8_e4m3fn, 8, 1}},
    {DType::kFloat8E5M2, {kDLFloat8_e5m2, 8, 1}},
    {DType::kFloat8E8M0FNU, {kDLFloat8_e8m0fnu, 8, 1}},
    {DType::kFloat4E2M1FNx2, {kDLFloat4_e2m1fn, 4, 2}},
    {DType::kInt8, {kDLInt, 8, 1}},
    {DType::kInt32, {kDLInt, 32, 1}},
    {DType::kInt64, {kDLInt, 64, 1}},
};

[[noreturn]] void refuse_type(const Check& check, std::string_view name, std::string_view type) {
  std::string known;
  for (const DType dtype : kDTypes) known += concat(known.empty() ? "" : ", ", dtype);
  check.fail(Error::Kind::kType, name, " is ", type, ", which is not supported; Falchion's types are ", known);
}

[[noreturn]] void refuse_device(const Check& check, std::string_view name, DLDeviceType kind) {
  check.value(kind != kDLCUDAManaged, name, " is in managed memory, for which DLPack names no GPU: copy it to one");
  check.fail(Error::Kind::kValue, name, " must be on the CPU or a CUDA GPU, but is on DLPack device type ", kind);
}

DType dtype_named(const Check& check, std::string_view name, std::string_view type) {
  for (const DType dtype : kDTypes) {
    if (type == name_of(dtype)) return dtype;
  }
  refuse_type(check, name, type);
}

Dims dims_of(const Check& check, std::string_view name, const int64_t* values, size_t rank) {
  check.value(rank <= kMaxRank, name, " may have at most ", kMaxRank, " dimensions, but has ", rank);
  return Dims(std::span(values, rank));
}

TensorSpan from_dlpack(const Check& check, std::string_view name, const DLTensor& tensor) {
  const DLDeviceType kind = tensor.device.device_type;
  const bool on_cpu = kind == kDLCPU || kind == kDLCUDAHost;
  if (!on_cpu && kind != kDLCUDA) refuse_device(check, name, kind);
  for (const auto& [dtype, theirs] : kDlpackTypes) {
    if (tensor.dtype != theirs) continue;
    TensorSpan span = TensorSpan::contiguous(static_cast<char*>(tensor.data) + tensor.byte_offset, dtype,
                                             dims_of(check, name, tensor.shape, tensor.ndim),
                                             on_cpu ? Device::cpu() : Device::cuda(tensor.device.device_id));
    if (tensor.strides) span.strides = dims_of(check, name, tensor.strides, tensor.ndim);
    return span;
  }
  refuse_type(check, name, std::string(tvm::ffi::DLDataTypeToString(tensor.dtype)));
}

TensorSpan from_parts(const Check& check, std::string_view name, const Array<Any>& parts) {
  const auto dims = [&](const Shape& values) { return dims_of(check, name, values.data(), values.size()); };
  const std::string type = parts[1].cast<String>();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has the address only as a number
  return {reinterpret_cast<void*>(parts[0].cast<int64_t>()),
          type == name_of(DType::kInt64) ? DType::kInt64 : dtype_named(check, name, type), dims(parts[2].cast<Shape>()),
          dims(parts[3].cast<Shape>()), parts[4] == nullptr ? Device::cpu() : Device::cuda(parts[4].cast<int>())};
}

const char* python_name(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::kValue: return "ValueError";
    case Error::Kind::kType: return "TypeError";
    default: return "RuntimeError";
  }
}

}  // namespace

void Call::refuse(std::string_view name, std::string_view kind, tvm::ffi::AnyView given) const {
  const auto kind_of_given = [&] {
    if (given == nullptr) return "None";
    if (given.as<bool>()) return "bool";
    if (given.as<int64_t>()) return "int";
    if (given.as<double>()) return "float";
    if (given.try_cast<String>()) return "str";
    if (given.try_cast<DLTensor*>()) return "a tensor";
    return given.try_cast<Array<Any>>() ? "a sequence" : "another kind of object";
  };
  check_.fail(Error::Kind::kType, name, " must be ", kind, ", but is ", kind_of_given());
}

tvm::ffi::AnyView Call::peek() const {
  check_.type(taken_ < arguments_.size(), "the native function needs more than ", taken_, " arguments");
  return arguments_[taken_];
}

tvm::ffi::AnyView Call::next() {
  const tvm::ffi::AnyView argument = peek();
  ++taken_;
  return argument;
}

bool Call::skip_none() { return peek() == nullptr && next() == nullptr; }

Dims Call::shape() {
  const auto values = value<Shape>("shape", "a tuple of ints");
  return dims_of(check_, "a tensor", values.data(), values.size());
}

Format Call::format() { return parse_format(check_, text("format")); }

DType Call::dtype(std::string_view name) { return dtype_named(check_, name, text(name)); }

TensorSpan Call::indices(std::string_view name) {
  const tvm::ffi::AnyView argument = next();
  check_.type(argument != nullptr, name, " must be a tensor, but is None");
  if (const auto tensor = argument.try_cast<DLTensor*>()) return from_dlpack(check_, name, **tensor);
  return from_parts(check_, name, argument.cast<Array<Any>>());
}

std::optional<TensorSpan> Call::optional_indices(std::string_view name) {
  return skip_none() ? std::nullopt : std::optional(indices(name));
}

TensorSpan Call::tensor(std::string_view name) {
  TensorSpan tensor = indices(name);
  if (tensor.dtype == DType::kInt64) refuse_type(check_, name, name_of(tensor.dtype));
  return tensor;
}

std::optional<TensorSpan> Call::optional_tensor(std::string_view name) {
  return skip_none() ? std::nullopt : std::optional(tensor(name));
}

std::variant<TensorSpan, double, int64_t> Call::tensor_or_number(std::string_view name) {
  if (peek().as<int64_t>()) return next().cast<int64_t>();
  if (peek().as<double>()) return next().cast<double>();
  return tensor(name);
}

AnyOperand Call::operand(std::string_view name) {
  if (peek().try_cast<DLTensor*>() || peek().try_cast<Array<Any>>()) return tensor(name);
  const std::string format = text("format");
  const TensorSpan data = tensor(format.empty() ? name : "data");
  const std::optional<TensorSpan> scale = optional_tensor("scale");
  const std::optional<TensorSpan> global_scale = optional_tensor("global_scale");
  const std::optional<TensorSpan> zero_point = optional_tensor("zero_point");
  const bool swizzled = flag("swizzled");
  const std::optional<Shape> sizes = optional<Shape>("the shape", "a tuple of ints");
  if (sizes && !format.empty()) {
    check_.value(!sizes->empty(), name, " has no layout version");
    return PackedWeight{data, dims_of(check_, name, sizes->data() + 1, sizes->size() - 1), parse_format(check_, format),
                        global_scale, int(sizes->front())};
  }
  if (!scale) check_.fail(Error::Kind::kType, "scale must be a tensor, but is None");
  if (sizes) return ScaledSpan{data, *scale, dims_of(check_, "a block", sizes->data(), sizes->size()), swizzled};
  return QuantizedTensor{data, *scale, parse_format(check_, format), global_scale, swizzled, zero_point};
}

QuantizedTensor Call::quantized() { return as_quantized(check_, "q", operand("q")); }

PackedWeight Call::packed() {
  const AnyOperand w = operand("w");
  check_.type(std::holds_alternative<PackedWeight>(w), "w must be a packed weight");
  return std::get<PackedWeight>(w);
}

Stream current_stream(Device device) {
  return device.kind == Device::Kind::kCuda ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr;
}

Shape to_python(const Dims& dims) { return {dims.begin(), dims.end()}; }

void throw_for_python(const char* operation) {
  try {
    throw;
  } catch (const Error& error) {
    throw tvm::ffi::Error(python_name(error.kind()), error.what(), "");
  } catch (const std::bad_alloc&) {
    throw tvm::ffi::Error("MemoryError", concat(operation, ": out of host memory"), "");
  }
}

int serve(const char* operation, Any (*function)(Call&), const TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  *reinterpret_cast<Any*>(result) =
      answer(operation, function, {reinterpret_cast<const tvm::ffi::AnyView*>(arguments), count});
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace falchion::detail::ffi
