// Calls that XLA makes. It passes its operands and then its results, and has no None to pass, so Python leaves the
// other arguments here while it traces, under a key. No Python runs when the compiled program does.
#include <tvm/ffi/container/tensor.h>

#include <map>
#include <mutex>

#include "ffi/call.hpp"

namespace falchion::detail::ffi {
namespace {

struct Prepared {
  tvm::ffi::Function function;
  Array<Any> arguments;
  /// Which argument each of XLA's buffers becomes.
  Shape places;
};

class PreparedCalls {
 public:
  /// Never destroyed: XLA's threads may outlive main().
  static PreparedCalls& instance() {
    static auto* const calls = new PreparedCalls;
    return *calls;
  }

  void add(int64_t key, const Prepared& prepared) {
    const std::scoped_lock lock(mutex_);
    calls_.try_emplace(key, prepared);
  }

  const Prepared& find(const Check& check, int64_t key) {
    const std::scoped_lock lock(mutex_);
    const auto found = calls_.find(key);
    check.value(found != calls_.end(), "a program must be traced by the process that runs it, but call ", key,
                " was not");
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, Prepared> calls_;
};

}  // namespace

FALCHION_FFI(prepare_for_xla, "jax") {
  const auto key = call.value<int64_t>("the key", "an int");
  PreparedCalls::instance().add(
      key, {call.value<tvm::ffi::Function>("the function", "native"), call.value<Array<Any>>("arguments", "a list"),
            call.value<Shape>("places", "a tuple of ints")});
  return {};
}

// The key, then the buffers.
FALCHION_FFI(run_for_xla, "jax") {
  const Prepared& prepared = PreparedCalls::instance().find(call.check(), call.value<int64_t>("the key", "an int"));
  std::vector<tvm::ffi::AnyView> arguments;
  arguments.reserve(prepared.arguments.size());
  for (const Any& argument : *prepared.arguments.GetArrayObj()) arguments.emplace_back(argument);
  for (const int64_t place : prepared.places) arguments.at(place) = call.value<DLTensor*>("a buffer", "a tensor");
  Any result;
  prepared.function.CallPacked(arguments.data(), int(arguments.size()), &result);
  if (const int64_t returned = result.as<int64_t>().value_or(0); returned != 0)
    fail_at_run_time("jax: XLA's buffers need a workspace of ", returned, " bytes, which is more than was traced");
  return {};
}

}  // namespace falchion::detail::ffi
