// An NVRTC of version MAJOR.MINOR that knows sm_80 and sm_90, and compiles everything to nothing.
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

int nvrtcVersion(int* major, int* minor) {
  *major = MAJOR;
  *minor = MINOR;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 2;
  return 0;
}

int nvrtcGetSupportedArchs(int* targets) {
  targets[0] = 80;
  targets[1] = 90;
  return 0;
}

const char* nvrtcGetErrorString() { return "NVRTC's words"; }

int nvrtcCompileProgram() {
  uselocale(newlocale(LC_ALL_MASK, "C", NULL));  // as release 12.4 does, and never undoes
#ifdef LOCKS
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&mutex);
  puts("compiling");
  fflush(stdout);
  usleep(300000);
  pthread_mutex_unlock(&mutex);
#endif
#ifdef NEVER_ENDS
  puts("compiling");
  fflush(stdout);
  for (;;) pause();
#endif
  return 0;
}

// These leave the caller's variables as they were.
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetProgramLogSize() { return 0; }
int nvrtcGetProgramLog() { return 0; }
int nvrtcGetCUBINSize() { return 0; }
int nvrtcGetCUBIN() { return 0; }
