#include "cuda/runtime/driver.hpp"

#include "cuda/runtime/library.hpp"

namespace falchion::detail::cuda {
namespace {

const Library& driver_library() {
  static const std::optional<Library> library = Library::open("libcuda.so.1");
  if (!library) fail_at_run_time("no NVIDIA driver was found: libcuda.so.1 does not load");
  return *library;
}

Driver load() {
  Driver d;
  const auto bind = [](auto&... entries) { (driver_library().bind(entries.function, entries.name), ...); };
  bind(d.init, d.get_version, d.device_count, d.device_get, d.device_name, d.device_attribute, d.device_memory,
       d.retain_primary_context, d.current_context, d.push_context, d.pop_context, d.exchange_capture_mode,
       d.load_module, d.module_function, d.function_attribute, d.set_function_attribute, d.max_active_clusters,
       d.max_active_ctas, d.launch, d.fill_bytes, d.encode_tensor_map);
  d.init(0);
  d.get_version(&d.version);
  return d;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

void fail_driver_call(const char* name, int result) {
  int (*describe)(int, const char**) = nullptr;
  driver_library().bind(describe, "cuGetErrorString");
  const char* text = nullptr;
  describe(result, &text);
  fail_at_run_time(name, " failed with CUDA error ", result, ": ", text ? text : "unknown");
}

}  // namespace falchion::detail::cuda
