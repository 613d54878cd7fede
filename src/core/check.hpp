// Argument checks, and the errors that they throw. A message names the operation, the rule and the value.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "falchion/error.hpp"
#include "falchion/tensor.hpp"

namespace falchion::detail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // this text includes kernel source
  (text << ... << parts);
  return std::move(text).str();
}

template <class... Parts>
[[noreturn]] void fail_at_run_time(const Parts&... parts) {
  throw Error(Error::Kind::kRuntime, concat(parts...));
}

/// A tensor, with the name by which the caller knows it.
struct Argument {
  std::string_view name;
  const TensorSpan& tensor;
};

/// The checks of one operation. Messages are put together only on failure.
class Check {
 public:
  constexpr explicit Check(std::string_view operation) : operation_(operation) {}

  template <class... Parts>
  [[noreturn]] void fail(Error::Kind kind, const Parts&... parts) const {
    throw Error(kind, concat(operation_, ": ", parts...));
  }

  template <class... Parts>
  void value(bool holds, const Parts&... parts) const {
    if (!holds) fail(Error::Kind::kValue, parts...);
  }

  template <class... Parts>
  void type(bool holds, const Parts&... parts) const {
    if (!holds) fail(Error::Kind::kType, parts...);
  }

  /// The view describes real memory on the same device as `first`.
  void readable(Argument argument, Argument first) const;
  /// As readable(), and no two of its elements share an address.
  void writable(Argument argument, Argument first) const;
  /// FP32, FP16 or BF16.
  void floating(Argument argument) const;
  void shape(Argument argument, const Dims& expected) const;
  void contiguous(Argument argument) const;
  void disjoint(Argument written, Argument other) const;

 private:
  std::string_view operation_;
};

}  // namespace falchion::detail
