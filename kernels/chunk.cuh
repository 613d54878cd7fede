// Elements in registers: one, and runs of consecutive ones.
#pragma once

#include "falchion/common/dtype.hpp"
#include "ptx/mma.cuh"
#include "ptx/pair.cuh"

namespace falchion::detail {

/// The value of the code in the low bits. The other bits may be anything.
template <class T>
FALCHION_DEVICE float value_of(uint32_t code) {
  if constexpr (kSame<T, float>) {
    return float_of(code);
  } else if constexpr (kIsInteger<T>) {
    return float(T(code));
  } else if constexpr (kSame<T, Float8E8M0FNU>) {
    return float(T::from_bits(uint8_t(code)));
  } else if constexpr (kSame<T, Float8E5M2>) {
    return ptx::widen<Float16>(code << 8).x;
  } else if constexpr (T::kWidth == 16) {
    return ptx::widen<T>(code).x;
  } else {
    // At the bottom of FP32's exponent the code is its value times a power of two, subnormals included.
    constexpr int kMagnitudeBits = T::kWidth - 1;
    constexpr uint32_t kKept = 0x80000000 | ((1U << kMagnitudeBits) - 1) << (23 - T::kMantissaBits);
    const int placed = int(code << (32 - T::kWidth)) >> (8 - kMagnitudeBits + T::kMantissaBits);
    const float value = float_of(placed & kKept) * power_of_two(127 - T::kBias);
    return kSame<T, Float8E4M3FN> && fabsf(value) > float(T::largest()) ? float_of(kNanBits) : value;
  }
}

/// An FP32, FP16 or BF16 number whose type is known only at run time.
FALCHION_DEVICE float load_float(const uint8_t* address, DType dtype) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  const uint32_t code = *reinterpret_cast<const uint16_t*>(address);
  return dtype == DType::kFloat16 ? value_of<Float16>(code) : value_of<BFloat16>(code);
}

/// Moves the first half of `words`, and one more, down by `count`, which is less than twice `Step`. Registers cannot be
/// indexed, so this is a barrel shifter.
template <int Step, int N>
FALCHION_DEVICE void drop_words(uint32_t (&words)[N], int count) {
  if constexpr (Step > 0) {
    FALCHION_UNROLL
    for (int i = 0; i < N / 2 + Step; ++i)
      words[i] = __byte_perm(words[i], words[i + Step], count & Step ? 0x7654 : 0x3210);
    drop_words<Step / 2>(words, count);
  }
}

/// N elements of T as they lie in memory, aligned so that they move as vectors.
template <class T, int N>
struct alignas(lesser(N* int{sizeof(T)}, 16)) Chunk {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = ceil_div(kBytes, 4);
  static constexpr int kPerWord = N / kWords;

  Unsigned<lesser(kBytes, 4)> word[kWords];

  /// Element i of a chunk of FP32, FP16 or BF16.
  FALCHION_DEVICE float operator[](int i) const {
    if constexpr (kSame<T, float>) {
      return float_of(word[i]);
    } else {
      const float2 pair = ptx::widen<T>(word[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    }
  }

  /// The chunk of FP32, FP16 or BF16 whose element i is value(i), rounded.
  template <class Value>
  FALCHION_DEVICE static Chunk from(Value value) {
    Chunk chunk;
    FALCHION_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSame<T, float>) {
        chunk.word[i] = bits_of(value(i));
      } else {
        chunk.word[i] = ptx::narrow<T>(value(2 * i), value(2 * i + 1));
      }
    }
    return chunk;
  }

  /// The largest of the elements' magnitude_bits(), in a chunk of FP32, FP16 or BF16.
  [[nodiscard]] FALCHION_DEVICE uint32_t peak_bits() const {
    uint32_t peak = 0;
    if constexpr (kSame<T, float>) {
      FALCHION_UNROLL
      for (int i = 0; i < N; ++i) peak = greater(peak, magnitude_bits(float_of(word[i])));
      return peak;
    } else {
      peak = word[0];
      FALCHION_UNROLL
      for (int i = 1; i < kWords; ++i) peak = ptx::larger_magnitude<T>(peak, word[i]);
      return bits_of(ptx::widen<T>(ptx::larger_magnitude<T>(peak, ptx::broadcast(peak, 1))).x);
    }
  }

  /// The chunk that starts `bytes` into `low`, and runs on into `high`.
  FALCHION_DEVICE static Chunk between(const Chunk& low, const Chunk& high, int bytes) {
    uint32_t words[2 * kWords];
    FALCHION_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = low.word[i];
      words[kWords + i] = high.word[i];
    }
    drop_words<kWords / 2>(words, bytes / 4);
    Chunk chunk;
    FALCHION_UNROLL
    for (int i = 0; i < kWords; ++i) {
      chunk.word[i] = sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * bytes);
    }
    return chunk;
  }
};

/// Makes the compiler hold chunks as they are, where it would keep their widened values in twice the registers.
template <class Values, int Chunks>
FALCHION_DEVICE void pin(Values (&values)[Chunks]) {
  FALCHION_UNROLL
  for (int i = 0; i < Chunks; ++i) ptx::pin(values[i].word);
}

}  // namespace falchion::detail
