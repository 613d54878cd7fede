// One call from Python: its arguments on the way in, and its errors on the way out.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <optional>

#include "core/check.hpp"
#include "core/operand.hpp"
#include "core/process.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail::ffi {

using tvm::ffi::Any;
using tvm::ffi::Array;
using tvm::ffi::Shape;
using tvm::ffi::String;

/// Hands out the arguments in order. A quantized or packed tensor is several of them in a row, which costs less per
/// call than an object would.
class Call {
 public:
  Call(std::string_view operation, tvm::ffi::PackedArgs arguments) : check_(operation), arguments_(arguments) {}

  [[nodiscard]] const Check& check() const { return check_; }
  /// For a function that serves several operations, once it knows which.
  void rename(std::string_view operation) { check_ = Check(operation); }

  /// For a function whose last arguments may be left out.
  [[nodiscard]] bool has_more() const { return taken_ < arguments_.size(); }

  /// Takes the next argument if it is None.
  bool skip_none();

  /// `kind` is how Python would name T.
  template <class T>
  T value(std::string_view name, std::string_view kind) {
    const tvm::ffi::AnyView argument = next();
    if (std::optional<T> converted = argument.try_cast<T>()) return *std::move(converted);
    refuse(name, kind, argument);
  }

  template <class T>
  std::optional<T> optional(std::string_view name, std::string_view kind) {
    return skip_none() ? std::nullopt : std::optional(value<T>(name, kind));
  }

  bool flag(std::string_view name) { return value<bool>(name, "a bool"); }
  float number(std::string_view name) { return float(value<double>(name, "a number")); }
  std::string text(std::string_view name) { return value<String>(name, "a str"); }
  Dims shape();
  Format format();
  DType dtype(std::string_view name);

  /// A DLPack tensor, or (address, type name, shape, strides, GPU index or None). The second serves fake tensors, and
  /// NumPy, whose DLPack export takes neither ml_dtypes nor, through tvm-ffi, read-only arrays.
  std::optional<TensorSpan> optional_tensor(std::string_view name);
  TensorSpan tensor(std::string_view name);
  /// As tensor(), and it may be int64.
  TensorSpan indices(std::string_view name);
  std::optional<TensorSpan> optional_indices(std::string_view name);
  std::variant<TensorSpan, double, int64_t> tensor_or_number(std::string_view name);

  /// A tensor, or what Python's `flatten` makes of any other operand. This is the one place that reads those parts.
  AnyOperand operand(std::string_view name);
  QuantizedTensor quantized();
  PackedWeight packed();

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view kind, tvm::ffi::AnyView given) const;
  tvm::ffi::AnyView peek() const;
  tvm::ffi::AnyView next();

  Check check_;
  tvm::ffi::PackedArgs arguments_;
  int taken_ = 0;
};

/// The stream that the tensors' framework has current.
Stream current_stream(Device device);

Shape to_python(const Dims& dims);

/// In a handler: throws an Error again as the Python exception of its kind.
[[noreturn]] void throw_for_python(const char* operation);

template <class Function>
Any answer(const char* operation, const Function& function, tvm::ffi::PackedArgs arguments) {
  const DefaultFloatMode mode;
  try {
    Call call(operation, arguments);
    return function(call);
  } catch (...) {
    throw_for_python(operation);
  }
}

/// answer(), through tvm-ffi's C interface.
int serve(const char* operation, Any (*function)(Call&), const TVMFFIAny* arguments, int count, TVMFFIAny* result);

}  // namespace falchion::detail::ffi

/// Defines the module's function `name`, whose messages begin with `operation`. Its body sees a Call& `call`.
#define FALCHION_FFI(name, operation)                                                              \
  static Any ffi_##name(Call& call);                                                               \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* arguments, int count, \
                                                     TVMFFIAny* result) {                          \
    return serve(operation, ffi_##name, arguments, count, result);                                 \
  }                                                                                                \
  static Any ffi_##name([[maybe_unused]] Call& call)
