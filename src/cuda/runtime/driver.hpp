// The part of the CUDA driver API that Falchion calls, declared here so that building needs no toolkit.
// A test holds these declarations to cuda.h, as it does each number in this folder whose comment names its enumerator.
#pragma once

#include <cstddef>
#include <string>

#include "falchion/common/base.hpp"
#include "falchion/tensor.hpp"

namespace falchion::detail::cuda {

using Context = struct OpaqueContext*;
using GreenContext = struct OpaqueGreenContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

/// CUlaunchAttribute.
struct LaunchAttribute {
  static constexpr int kClusterDimension = 4;                 // CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
  static constexpr int kProgrammaticStreamSerialization = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

  int id;
  alignas(8) unsigned value[16];
};

/// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// CUdevResource, where it is a set of SMs.
struct SmResource {
  static constexpr int kType = 1;  // CU_DEV_RESOURCE_TYPE_SM

  unsigned header[24];
  unsigned count;
  unsigned smallest_partition;
  unsigned coscheduled;  ///< SMs that are sure to be able to share a cluster. Drivers before CUDA 13 do not say
  unsigned unused[9];
};

/// An entry point that throws an Error in place of returning a CUresult.
template <class... Args>
struct Entry {
  const char* name;
  int (*function)(Args...) = nullptr;

  void operator()(Args... args) const;
};

struct Driver {
  Entry<unsigned> init{"cuInit"};
  Entry<int*> get_version{"cuDriverGetVersion"};
  Entry<int*> device_count{"cuDeviceGetCount"};
  Entry<int*, int> device_get{"cuDeviceGet"};
  Entry<char*, int, int> device_name{"cuDeviceGetName"};
  Entry<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Entry<size_t*, int> device_memory{"cuDeviceTotalMem_v2"};
  Entry<Context*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Entry<Context*> current_context{"cuCtxGetCurrent"};
  Entry<Context> push_context{"cuCtxPushCurrent_v2"};
  Entry<Context*> pop_context{"cuCtxPopCurrent_v2"};
  Entry<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Entry<Module*, const void*> load_module{"cuModuleLoadData"};
  Entry<Function*, Module, const char*> module_function{"cuModuleGetFunction"};
  Entry<int*, int, Function> function_attribute{"cuFuncGetAttribute"};
  Entry<Function, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Entry<int*, Function, int, size_t> max_active_ctas{"cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Entry<int*, Function, const LaunchConfig*> max_active_clusters{"cuOccupancyMaxActiveClusters"};
  Entry<const LaunchConfig*, Function, void**, void**> launch{"cuLaunchKernelEx"};
  Entry<void*, unsigned char, size_t, Stream> fill_bytes{"cuMemsetD8Async"};
  Entry<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, int, int,
        int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};

  // For green contexts, which came with CUDA 12.4. Before that some of these are null.
  Entry<Stream, Context*> stream_context{"cuStreamGetCtx"};
  Entry<Stream, GreenContext*> stream_green_context{"cuStreamGetGreenCtx"};
  Entry<Context*, GreenContext> context_of_green{"cuCtxFromGreenCtx"};
  Entry<GreenContext, SmResource*, int> green_resource{"cuGreenCtxGetDevResource"};
  Entry<int*> context_device{"cuCtxGetDevice"};
  Entry<Context, uint64_t*> context_id{"cuCtxGetId"};

  int version = 0;  ///< 13000 for CUDA 13.0
};

/// Loads and initialises the driver on first use. Throws if there is none, if it is too old, or if it finds no GPU.
const Driver& driver();

/// Adds the usual cause of this result, and the remedy, to the driver's own words.
[[noreturn]] void fail_driver_call(const char* name, int result);

template <class... Args>
void Entry<Args...>::operator()(Args... args) const {
  if (const int result = function(args...)) fail_driver_call(name, result);
}

}  // namespace falchion::detail::cuda
