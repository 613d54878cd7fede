// Integer types and small helpers for code that is compiled for both host and device.
// NVRTC has no standard library, so nothing in this folder may depend on one.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>
#endif

#ifdef __CUDACC__
#define FALCHION_HOST_DEVICE __host__ __device__ __forceinline__
#define FALCHION_DEVICE __device__ __forceinline__
#define FALCHION_UNROLL _Pragma("unroll")
#define FALCHION_ROLLED _Pragma("unroll 1")
#ifndef FALCHION_SM  // the compute capability whose instructions may be used; tests set a lower one than the GPU's
#define FALCHION_SM (__CUDA_ARCH__ / 10)
#endif
#else
#define FALCHION_HOST_DEVICE inline
#define FALCHION_UNROLL _Pragma("GCC unroll 16")
#define FALCHION_ROLLED
#endif

namespace falchion {

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using int64_t = long long;
#else
using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;
#endif

/// The most dimensions that a tensor may have.
inline constexpr int kMaxRank = 8;

namespace detail {

template <class T>
struct Identity {
  using Type = T;
};

/// Leaves the deduction of T to the other arguments.
template <class T>
using Like = typename Identity<T>::Type;

template <bool First, class A, class B>
struct Choice : Identity<B> {};
template <class A, class B>
struct Choice<true, A, B> : Identity<A> {};

template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

template <int Bytes>
struct UnsignedOfSize;
template <>
struct UnsignedOfSize<1> : Identity<uint8_t> {};
template <>
struct UnsignedOfSize<2> : Identity<uint16_t> {};
template <>
struct UnsignedOfSize<4> : Identity<uint32_t> {};

template <int Bytes>
using Unsigned = typename UnsignedOfSize<Bytes>::Type;

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
FALCHION_HOST_DEVICE constexpr T lesser(T a, Like<T> b) {
  return b < a ? b : a;
}

template <class T>
FALCHION_HOST_DEVICE constexpr T greater(T a, Like<T> b) {
  return a < b ? b : a;
}

template <class T>
FALCHION_HOST_DEVICE constexpr T ceil_div(T a, Like<T> b) {
  return (a + b - 1) / b;
}

template <class T>
FALCHION_HOST_DEVICE constexpr T round_up(T a, Like<T> multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// A negative count rotates left.
FALCHION_HOST_DEVICE constexpr uint32_t rotate_right(uint32_t word, int count) {
  return word >> (count & 31) | word << (-count & 31);
}

FALCHION_HOST_DEVICE constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
FALCHION_HOST_DEVICE constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

/// The bits of |value|. As integers they order like the magnitudes, with NaN above infinity.
FALCHION_HOST_DEVICE constexpr uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFF; }

inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kNanBits = 0x7FC00000;

/// 2^exponent, for exponents from -149 to 127.
FALCHION_HOST_DEVICE constexpr float power_of_two(int exponent) {
  return float_of(exponent >= -126 ? uint32_t(exponent + 127) << 23 : 1U << (exponent + 149));
}

}  // namespace detail
}  // namespace falchion
