// A driver with one GPU that runs nothing. A test chooses its version, its GPU and its failures with -D.
//
// A stream or context whose handle is from 3 to 131 is a green one with so many SMs, which form clusters of at most
// half that size. Any other is the primary context's. Launches are recorded for take_launches().
#include <stdint.h>
#include <stdio.h>
#include <string.h>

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

enum { kPrimary = 132, kInvalidClusterSize = 912 };

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  intptr_t stream;
  struct {
    int id, unused;
    unsigned value[16];
  }* attributes;
  unsigned attribute_count;
} LaunchConfig;

static _Thread_local intptr_t contexts[8];
static _Thread_local int depth;
static char launches[1 << 12];

static intptr_t context_of(intptr_t stream) {
  return stream <= 2 ? contexts[depth] : stream < kPrimary ? stream : kPrimary;
}

static int answer_handle(intptr_t* place, intptr_t value) {
  *place = value;
  return 0;
}

static int answer(int* place, int value) {
  *place = value;
  return 0;
}

int cuInit() { return INIT_RESULT; }
int cuModuleLoadData() { return LOAD_RESULT; }

int cuDriverGetVersion(int* version) { return answer(version, VERSION); }
int cuDeviceGetCount(int* count) { return answer(count, GPUS); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }

int cuDeviceGetName(char* name, int size) {
  snprintf(name, size, NAME);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
  enum {
    kMultiprocessors = 16,
    kMemoryKilohertz = 36,
    kBusBits = 37,
    kMajor = 75,
    kMinor = 76,
    kSharedBytesPerSm = 81
  };
  switch (attribute) {
    case kMultiprocessors: return answer(value, kPrimary);
    case kMemoryKilohertz: return answer(value, 2619000);
    case kBusBits: return answer(value, 5120);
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

int cuDevicePrimaryCtxRetain(intptr_t* context) { return answer_handle(context, kPrimary); }
int cuCtxGetCurrent(intptr_t* context) { return answer_handle(context, contexts[depth]); }
int cuCtxPushCurrent_v2(intptr_t context) { return answer_handle(&contexts[++depth], context); }
int cuCtxPopCurrent_v2(intptr_t* context) { return answer_handle(context, contexts[depth--]); }
int cuStreamGetCtx(intptr_t stream, intptr_t* context) { return answer_handle(context, context_of(stream)); }
int cuModuleGetFunction(char** function, void* module, const char* name) { return !(*function = strdup(name)); }

int cuLaunchKernelEx(const LaunchConfig* config, const char* function) {
  const unsigned cluster = config->attribute_count > 1 ? config->attributes[1].value[0] : 1;
  const int sms = context_of(config->stream);
  if (cluster > sms / 2) return kInvalidClusterSize;
#ifdef PRINTS_LAUNCHES
  printf("%u CTAs\n", config->grid[0]);
#endif
  const size_t used = strlen(launches);
  snprintf(launches + used, sizeof(launches) - used, "%s %u %u %u %d\n", function, config->grid[0], cluster,
           config->shared_bytes, sms);
  return LAUNCH_RESULT;
}

/// A line for each launch since the last call: the kernel, its CTAs, cluster and shared bytes, and the context's SMs.
const char* take_launches() {
  static char taken[sizeof(launches)];
  strcpy(taken, launches);
  launches[0] = 0;
  return taken;
}

#if VERSION >= 12000
int cuOccupancyMaxActiveClusters(int* clusters, void* function, const LaunchConfig* config) {
  const unsigned sms = contexts[depth];
  return answer(clusters, config->grid[0] > sms / 2 ? 0 : sms / config->grid[0]);
}
#endif

#if VERSION >= 12040
int cuStreamGetGreenCtx(intptr_t stream, intptr_t* green) {
  return answer_handle(green, context_of(stream) % kPrimary);
}
int cuCtxFromGreenCtx(intptr_t* context, intptr_t green) { return answer_handle(context, green); }
int cuGreenCtxGetDevResource(intptr_t green, int* resource) { return answer(&resource[24], green); }
#endif

// These leave the caller's variables as they were.
int cuDeviceTotalMem_v2() { return 0; }
int cuCtxGetDevice() { return 0; }
int cuCtxGetId() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuFuncGetAttribute() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor() { return 0; }
int cuMemsetD8Async() { return 0; }
#if VERSION >= 12000
int cuTensorMapEncodeTiled() { return 0; }
#endif
