// A driver with one GPU that runs nothing. A test chooses its version, its GPU and its failures with -D.
#include <stdio.h>

#ifndef VERSION
#define VERSION 13000
#endif
#ifndef GPUS
#define GPUS 1
#endif
#ifndef SM
#define SM 90
#endif
#ifndef NAME
#define NAME "Mock GPU"
#endif
#ifndef INIT_RESULT
#define INIT_RESULT 0
#endif
#ifndef LOAD_RESULT
#define LOAD_RESULT 0
#endif
#ifndef LAUNCH_RESULT
#define LAUNCH_RESULT 0
#endif

static int answer(int* place, int value) {
  *place = value;
  return 0;
}

int cuInit() { return INIT_RESULT; }
int cuModuleLoadData() { return LOAD_RESULT; }

// A launch's configuration begins with its grid.
int cuLaunchKernelEx(const unsigned* sizes) {
#ifdef PRINTS_LAUNCHES
  printf("%u CTAs\n", sizes[0] * sizes[1] * sizes[2]);
#endif
  return LAUNCH_RESULT;
}

int cuDriverGetVersion(int* version) { return answer(version, VERSION); }
int cuDeviceGetCount(int* count) { return answer(count, GPUS); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }

int cuDeviceGetName(char* name, int size) {
  snprintf(name, size, NAME);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytesPerSm = 81 };
  switch (attribute) {
    case kMultiprocessors: return answer(value, 132);
    case kMajor: return answer(value, SM / 10);
    case kMinor: return answer(value, SM % 10);
    case kSharedBytesPerSm: return answer(value, 228 * 1024);
    default: return answer(value, 227 * 1024);  // the others are sizes of shared memory
  }
}

int cuGetErrorString(int result, const char** text) {
  *text = "the driver's words";
  return 0;
}

#if VERSION >= 12000
int cuOccupancyMaxActiveClusters(int* clusters, void* function, const unsigned* grid) {
  return answer(clusters, 132 / grid[0]);
}
#endif

// These leave the caller's variables as they were.
int cuDeviceTotalMem_v2() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxGetCurrent() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuModuleGetFunction() { return 0; }
int cuFuncGetAttribute() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor() { return 0; }
int cuMemsetD8Async() { return 0; }
#if VERSION >= 12000
int cuTensorMapEncodeTiled() { return 0; }
#endif
