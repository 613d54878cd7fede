// For LD_PRELOAD: NVIDIA's libraries load from FOLDER or not at all, whatever this machine has and wherever.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void* dlopen(const char* path, int flags) {
  void* (*const next)(const char*, int) = dlsym(RTLD_NEXT, "dlopen");
  if (!path || !(strstr(path, "libcuda.so") || strstr(path, "libnvrtc"))) return next(path, flags);
  char mock[PATH_MAX];
  snprintf(mock, sizeof(mock), "%s/%s", FOLDER, basename(path));
  return next(mock, flags);
}
