// Runs of consecutive elements in registers, moved by vector accesses where the tensor allows.
#pragma once

#include "falchion/common/rows.hpp"
#include "ptx/pair.cuh"

namespace falchion::detail {

/// N elements of T as they lie in memory. `Aligned` promises that all N exist, are adjacent and start on a multiple
/// of the chunk's alignment. Otherwise they move one by one, and those past the row's end read as zero.
template <class T, int N>
struct alignas(lesser(N* int{sizeof(T)}, 16)) Chunk {
  static constexpr int kPerWord = 4 / sizeof(T);

  uint32_t word[N / kPerWord];

  template <bool Aligned>
  FALCHION_DEVICE static Chunk load(const Rows& rows, const uint8_t* row, int64_t column) {
    if constexpr (Aligned) return *reinterpret_cast<const Chunk*>(row + column * int{sizeof(T)});
    Chunk chunk{};
    FALCHION_UNROLL
    for (int i = 0; i < N; ++i) {
      if (column + i >= rows.width) continue;
      chunk.word[i / kPerWord] |= uint32_t{*reinterpret_cast<const Bits*>(row + (column + i) * rows.column_stride)}
                                  << shift(i);
    }
    return chunk;
  }

  template <bool Aligned>
  FALCHION_DEVICE void store(const Rows& rows, uint8_t* row, int64_t column) const {
    if constexpr (Aligned) {
      *reinterpret_cast<Chunk*>(row + column * int{sizeof(T)}) = *this;
    } else {
      FALCHION_UNROLL
      for (int i = 0; i < N; ++i) {
        if (column + i >= rows.width) continue;
        *reinterpret_cast<Bits*>(row + (column + i) * rows.column_stride) = Bits(word[i / kPerWord] >> shift(i));
      }
    }
  }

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
    for (int i = 0; i < N / kPerWord; ++i) {
      if constexpr (kSame<T, float>) {
        chunk.word[i] = bits_of(value(i));
      } else {
        chunk.word[i] = ptx::narrow<T>(value(2 * i), value(2 * i + 1));
      }
    }
    return chunk;
  }

 private:
  using Bits = Unsigned<sizeof(T)>;

  FALCHION_DEVICE static constexpr int shift(int i) { return i % kPerWord * 8 * int{sizeof(T)}; }
};

}  // namespace falchion::detail
