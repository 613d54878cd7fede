// Declares what NVRTC provides with no header, so that clang-tidy can read device code with no CUDA toolkit.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __CUDACC__ 1
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 {
  unsigned x, y;
};
struct uint3 {
  unsigned x, y, z;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern __device__ const uint3 threadIdx, blockIdx, gridDim;

__device__ int __shfl_sync(unsigned, int, int);
__device__ float __shfl_xor_sync(unsigned, float, int);
__device__ unsigned __shfl_xor_sync(unsigned, unsigned, int);
__device__ unsigned __shfl_up_sync(unsigned, unsigned, unsigned);
__device__ int __shfl_up_sync(unsigned, int, unsigned);
__device__ unsigned __ballot_sync(unsigned, int);
__device__ int __any_sync(unsigned, int);
__device__ unsigned __match_any_sync(unsigned, int);
__device__ int __reduce_add_sync(unsigned, int);
__device__ int __ffs(int);
__device__ int __popc(unsigned);
__device__ unsigned __byte_perm(unsigned, unsigned, unsigned);
__device__ unsigned __funnelshift_l(unsigned, unsigned, unsigned);
__device__ unsigned __funnelshift_r(unsigned, unsigned, unsigned);
__device__ unsigned __reduce_max_sync(unsigned, unsigned);
__device__ unsigned __reduce_min_sync(unsigned, unsigned);
__device__ void __syncwarp();
__device__ unsigned long __cvta_generic_to_shared(const void*);
__device__ void* __cvta_shared_to_generic(unsigned long);
[[gnu::const]] __device__ unsigned __isGlobal(const void*);
__device__ int __syncthreads_or(int);
__device__ unsigned atomicMax(unsigned*, unsigned);
__device__ int atomicMax(int*, int);
__device__ int atomicMin(int*, int);
__device__ float fmaf(float, float, float);
__device__ float __fmul_rn(float, float);
__device__ float erfcf(float);
__device__ float expf(float);
__device__ float fabsf(float);
__device__ float fminf(float, float);
__device__ float rsqrtf(float);
__device__ float tanhf(float);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
