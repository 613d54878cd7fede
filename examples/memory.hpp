// Memory for the example's tensors. A program that links the CUDA runtime would use cudaMalloc and cudaMemcpy; this one
// loads the driver at run time, so that it builds with no toolkit and starts with no GPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstring>
#include <falchion/falchion.hpp>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

class HostMemory {
 public:
  static constexpr falchion::Device kDevice = falchion::Device::cpu();

  /// The bytes last as long as this object.
  void* allocate(size_t bytes) { return blocks_.emplace_back(bytes).data(); }
  static void upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  static void download(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

/// As HostMemory, on the first GPU. Copies wait for the work on the default stream.
class GpuMemory {
 public:
  static constexpr falchion::Device kDevice = falchion::Device::cuda(0);

  static bool available() {
    int count = 0;
    return driver() && entry<unsigned>("cuInit")(0) == 0 && entry<int*>("cuDeviceGetCount")(&count) == 0 && count > 0;
  }

  /// Makes the primary context, in which Falchion works, current on this thread.
  GpuMemory() {
    int device = 0;
    void* context = nullptr;
    call("cuInit", 0U);
    call("cuDeviceGet", &device, kDevice.index);
    call("cuDevicePrimaryCtxRetain", &context, device);
    call("cuCtxSetCurrent", context);
  }

  void* allocate(size_t bytes) {
    void* data = nullptr;
    call("cuMemAlloc_v2", &data, bytes);
    return blocks_.emplace_back(data, entry<void*>("cuMemFree_v2")).get();
  }
  static void upload(void* to, const void* from, size_t bytes) { call("cuMemcpyHtoD_v2", to, from, bytes); }
  static void download(void* to, const void* from, size_t bytes) { call("cuMemcpyDtoH_v2", to, from, bytes); }

 private:
  template <class... Arguments>
  using Entry = int (*)(Arguments...);

  static void* driver() {
    static void* const handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return handle;
  }

  template <class... Arguments>
  static Entry<Arguments...> entry(const char* name) {
    void* const address = driver() ? dlsym(driver(), name) : nullptr;
    if (!address) throw std::runtime_error(std::string("no NVIDIA driver has ") + name);
    return reinterpret_cast<Entry<Arguments...>>(address);
  }

  /// The arguments must have the very types that the driver declares.
  template <class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    const int result = entry<Arguments...>(name)(arguments...);
    if (result != 0) throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(result));
  }

  std::vector<std::unique_ptr<void, Entry<void*>>> blocks_;
};

}  // namespace example
