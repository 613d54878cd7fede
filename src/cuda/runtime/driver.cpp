#include "cuda/runtime/driver.hpp"

#include "cuda/runtime/library.hpp"

namespace falchion::detail::cuda {
namespace {

/// The first with tensor maps.
constexpr int kOldestVersion = 12000;

const Library& driver_library() {
  static const Library library = [] {
    if (const auto found = Library::open("libcuda.so.1")) return *found;
    fail_at_run_time("no NVIDIA driver was found (", dlerror(),
                     "): install one, or start the container with `--gpus all`");
  }();
  return library;
}

Driver load() {
  Driver d;
  const auto bind = [](auto&... entries) { (driver_library().bind(entries.function, entries.name), ...); };
  bind(d.get_version);
  d.get_version(&d.version);
  if (d.version < kOldestVersion) {
    fail_at_run_time("the NVIDIA driver is for CUDA ", d.version / 1000, '.', d.version % 1000 / 10,
                     ", but Falchion needs CUDA 12: update the driver to release 525 or later");
  }
  bind(d.init, d.device_count, d.device_get, d.device_name, d.device_attribute, d.device_memory,
       d.retain_primary_context, d.current_context, d.push_context, d.pop_context, d.exchange_capture_mode,
       d.load_module, d.module_function, d.function_attribute, d.set_function_attribute, d.max_active_clusters,
       d.max_active_ctas, d.launch, d.fill_bytes, d.encode_tensor_map);
  [](auto&... entries) { (driver_library().bind_if_present(entries.function, entries.name), ...); }(
      d.stream_context, d.stream_green_context, d.context_of_green, d.green_resource, d.context_device, d.context_id);
  d.init(0);
  return d;
}

/// For the results that are the fault of the machine or the process, and not of the call.
const char* advice_on(int result) {
  switch (result) {
    case 2:  // CUDA_ERROR_OUT_OF_MEMORY
      return "The driver needs some GPU memory for contexts and kernels: free some, as torch.cuda.empty_cache() does";
    case 3:  // CUDA_ERROR_NOT_INITIALIZED
      return "CUDA does not survive fork(): if a parent of this process used it, start children with 'spawn'";
    case 34:  // CUDA_ERROR_STUB_LIBRARY
      return "This libcuda.so.1 is the toolkit's stub: take its folder off LD_LIBRARY_PATH, and install a driver";
    case 46:  // CUDA_ERROR_DEVICE_UNAVAILABLE
      return "The GPU's compute mode may reserve it for another process: see `nvidia-smi`";
    case 100:  // CUDA_ERROR_NO_DEVICE
      return "Check that `nvidia-smi` lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it";
    case 200:  // CUDA_ERROR_INVALID_IMAGE
    case 209:  // CUDA_ERROR_NO_BINARY_FOR_GPU
      return "The kernel, new or cached, is likely from an NVRTC too new for this driver: update the driver, or "
             "compile again with an NVRTC no newer than the driver's CUDA. `falchion info` names both, and the cache";
    case 400:  // CUDA_ERROR_INVALID_HANDLE
    case 709:  // CUDA_ERROR_CONTEXT_IS_DESTROYED
      return "Pass a live stream of this GPU's primary context or of a green one, and never reset a GPU that Falchion "
             "has used";
    case 700:  // CUDA_ERROR_ILLEGAL_ADDRESS
    case 702:  // CUDA_ERROR_LAUNCH_TIMEOUT
    case 710:  // CUDA_ERROR_ASSERT
    case 714:  // CUDA_ERROR_HARDWARE_STACK_ERROR
    case 715:  // CUDA_ERROR_ILLEGAL_INSTRUCTION
    case 716:  // CUDA_ERROR_MISALIGNED_ADDRESS
    case 717:  // CUDA_ERROR_INVALID_ADDRESS_SPACE
    case 718:  // CUDA_ERROR_INVALID_PC
    case 719:  // CUDA_ERROR_LAUNCH_FAILED
      return "An earlier kernel, of any library, may be at fault, and the error lasts until the process ends: "
             "run again with CUDA_LAUNCH_BLOCKING=1 to find it";
    case 802:  // CUDA_ERROR_SYSTEM_NOT_READY
      return "Start the driver's daemons: a machine with NVSwitch needs nvidia-fabricmanager";
    case 803:  // CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    case 804:  // CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE
      return "libcuda.so.1 does not match the kernel's driver: reboot if that was updated, or remove cuda-compat";
    default: return nullptr;
  }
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
  std::string message = concat(name, " failed with CUDA error ", result);
  if (text) message += concat(": ", text);
  if (const char* advice = advice_on(result)) message += concat(". ", advice);
  fail_at_run_time(message);
}

}  // namespace falchion::detail::cuda
