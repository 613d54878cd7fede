// Memory, a stream and graphs. A program that links the CUDA runtime would use cudaMalloc, cudaStreamBeginCapture and
// their kin; this one loads the driver at run time, so that it builds with no toolkit and starts with no GPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstring>
#include <falchion/falchion.hpp>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

/// The CPU. All that it allocates lasts as long as it does.
class Backend {
 public:
  using Work = std::function<void()>;

  virtual ~Backend() = default;

  [[nodiscard]] virtual falchion::Device device() const { return falchion::Device::cpu(); }
  [[nodiscard]] virtual falchion::Stream stream() const { return nullptr; }

  virtual void* allocate(size_t bytes) { return blocks_.emplace_back(bytes).data(); }

  /// In the stream's order. Either may be called again with the same host memory as soon as it returns.
  virtual void upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  virtual void download(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

  /// Returns what does that work each time that it is called.
  virtual Work record(const Work& work) { return work; }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

/// The first GPU, on which work is recorded as a CUDA graph.
class GpuBackend final : public Backend {
 public:
  /// Makes the primary context, in which Falchion works, current on this thread.
  GpuBackend() {
    constexpr unsigned kNonBlocking = 1;
    int handle = 0;
    void* context = nullptr;
    call("cuInit", 0U);
    call("cuDeviceGet", &handle, 0);
    call("cuDevicePrimaryCtxRetain", &context, handle);
    call("cuCtxSetCurrent", context);
    call("cuStreamCreate", &stream_, kNonBlocking);
    own(stream_, "cuStreamDestroy_v2");
  }

  [[nodiscard]] falchion::Device device() const override { return falchion::Device::cuda(0); }
  [[nodiscard]] falchion::Stream stream() const override { return stream_; }

  void* allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes == 0) return data;
    call("cuMemAlloc_v2", &data, bytes);
    return own(data, "cuMemFree_v2");
  }

  void upload(void* to, const void* from, size_t bytes) override {
    call("cuMemcpyHtoDAsync_v2", to, from, bytes, stream_);
    call("cuStreamSynchronize", stream_);
  }

  void download(void* to, const void* from, size_t bytes) override {
    call("cuMemcpyDtoHAsync_v2", to, from, bytes, stream_);
    call("cuStreamSynchronize", stream_);
  }

  Work record(const Work& work) override {
    constexpr int kGlobalMode = 0;  // the strictest: any allocation or wait would fail
    void* graph = nullptr;
    void* runnable = nullptr;
    call("cuStreamBeginCapture_v2", stream_, kGlobalMode);
    work();
    call("cuStreamEndCapture", stream_, &graph);
    call("cuGraphInstantiateWithFlags", &runnable, own(graph, "cuGraphDestroy"), 0ULL);
    own(runnable, "cuGraphExecDestroy");
    return [runnable, stream = stream_] { call("cuGraphLaunch", runnable, stream); };
  }

 private:
  template <class... Arguments>
  using Entry = int (*)(Arguments...);

  template <class... Arguments>
  static Entry<Arguments...> entry(const char* name) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    void* const address = driver ? dlsym(driver, name) : nullptr;
    if (!address) throw std::runtime_error(std::string("no NVIDIA driver has ") + name);
    return reinterpret_cast<Entry<Arguments...>>(address);
  }

  /// The arguments must have the very types that the driver declares.
  template <class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    const int result = entry<Arguments...>(name)(arguments...);
    if (result != 0) throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(result));
  }

  void* own(void* handle, const char* release) { return owned_.emplace_back(handle, entry<void*>(release)).get(); }

  void* stream_ = nullptr;
  std::vector<std::unique_ptr<void, Entry<void*>>> owned_;
};

}  // namespace example
