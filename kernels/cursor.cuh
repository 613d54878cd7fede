// Moves a thread's chunks between a row and registers, by vectors wherever the row allows.
//
// Nothing outside the row is read or written. What lies past its end reads as zero.
#pragma once

#include "chunk.cuh"
#include "common/params/walk.hpp"
#include "ptx/tma.cuh"

namespace falchion::detail {

/// Where a thread's walk starts.
struct Place {
  int64_t row;
  int64_t column;
  int64_t left;  ///< columns from there to the row's end; none if the row does not exist

  FALCHION_DEVICE static Place in(const Rows& rows, int64_t row, int64_t column) {
    return {row, column, row < rows.count ? rows.width - column : 0};
  }

  /// The same columns of a vector that serves every row.
  [[nodiscard]] FALCHION_DEVICE Place in_vector() const { return {0, column, left}; }
};

template <class T, Walk W>
class Cursor {
 public:
  using Values = Chunk<T, W.length>;

 private:
  using Bits = Unsigned<sizeof(T)>;
  static constexpr int kFar = 1 << 30;
  static constexpr int kSize = sizeof(T);
  static constexpr bool kAligned = W.access == RowAccess::kAligned;
  static constexpr bool kShifted = W.access == RowAccess::kShifted && Values::kBytes >= 4;
  static constexpr bool kHasEdges = kShifted || W.access == RowAccess::kRagged;

  /// What memory holds round a chunk.
  struct Vectors {
    Values low;
    Values high;
  };

 public:
  struct Request;

  FALCHION_DEVICE Cursor(const Rows& rows, Place place)
      : stride_(W.access == RowAccess::kStrided ? rows.column_stride : kSize),
        first_(rows.row(place.row) + place.column * stride_),
        left_(place.left),
        starts_row_(place.column == 0) {}

  /// The cursor `columns` further on.
  [[nodiscard]] FALCHION_DEVICE Cursor at(int64_t columns) const {
    Cursor moved = *this;
    moved.first_ += columns * stride_;
    moved.left_ -= columns;
    moved.starts_row_ &= columns == 0;
    return moved;
  }

  /// Asks for the first `Chunks`. With none, the tensor need not exist.
  template <int Chunks = W.chunks>
  [[nodiscard]] FALCHION_DEVICE Request request() const {
    Request request{*this};
    FALCHION_UNROLL
    for (int i = 0; i < Chunks; ++i) request.ask(i);
    return request;
  }

  [[nodiscard]] FALCHION_DEVICE Values load(int i) const { return finish(i, start(i)); }
  FALCHION_DEVICE void load_all(Values (&values)[W.chunks]) const { request().take_all(values); }

  FALCHION_DEVICE void prefetch() const {
    FALCHION_UNROLL
    for (int i = 0; i < W.chunks; ++i) {
      if (left(i) > 0) ptx::prefetch_to_l2(address(i));
    }
  }

  /// The whole warp calls this.
  FALCHION_DEVICE void store(int i, const Values& values) const {
    if constexpr (kAligned) {
      if (left(i) > 0) *vector(i) = values;
    } else if constexpr (kShifted) {
      // A lane stores the vector that ends within its chunk, and gets the start of it from the lane before.
      Values before;
      FALCHION_UNROLL
      for (int w = 0; w < Values::kWords; ++w)
        before.word[w] = __shfl_up_sync(ptx::kWholeWarp, values.word[w], shift() != 0);
      const int lane = int(threadIdx.x % W.lanes);
      const bool head_stored = (lane > 0 || shift() == 0) && head() <= left(i);
      const bool tail_stored = lane < W.lanes - 1 && head() + W.length <= left(i);
      if (head_stored) *vector(i) = Values::between(before, values, -shift() & (Values::kBytes - 1));
      store_elements(i, values, head_stored ? head() : 0, tail_stored ? head() : W.length);
    } else if (kHasEdges && by_vectors(i)) {
      *vector(i) = values;
    } else {
      store_elements(i, values, 0, W.length);
    }
  }

  /// Whether any of chunk i is in the row.
  [[nodiscard]] FALCHION_DEVICE bool has(int i) const { return left(i) > 0; }

 private:
  [[nodiscard]] FALCHION_DEVICE int left(int i) const { return int(lesser(left_, kFar)) - i * W.stride; }
  [[nodiscard]] FALCHION_DEVICE uint8_t* address(int i) const { return first_ + i * W.stride * stride_; }

  /// How many bytes into a vector each chunk starts, and how many of its elements lie in that vector.
  [[nodiscard]] FALCHION_DEVICE int shift() const {
    return kShifted ? int(reinterpret_cast<uint64_t>(first_) % Values::kBytes) : 0;
  }
  [[nodiscard]] FALCHION_DEVICE int head() const { return W.length - shift() / kSize; }
  [[nodiscard]] FALCHION_DEVICE Values* vector(int i) const { return reinterpret_cast<Values*>(address(i) - shift()); }

  /// Whether the vectors that hold chunk i lie wholly in the row.
  [[nodiscard]] FALCHION_DEVICE bool by_vectors(int i) const {
    // One comparison, so that the loads are predicated and not branched round.
    const int reach = shift() == 0 ? W.length : head() + W.length;
    return (i == 0 && starts_row_ && shift() != 0 ? kFar + 1 : reach) <= left(i);
  }

  [[nodiscard]] FALCHION_DEVICE Vectors start(int i) const {
    if constexpr (!kAligned && !kHasEdges) return {has(i) ? load_elements(i) : Values{}};
    Vectors vectors{};
    if (by_vectors(i)) vectors.low = vector(i)[0];
    if (kShifted && by_vectors(i)) vectors.high = vector(i)[shift() != 0];
    return vectors;
  }

  [[nodiscard]] FALCHION_DEVICE Values finish(int i, const Vectors& vectors) const {
    Values values = vectors.low;
    if constexpr (kShifted) values = Values::between(vectors.low, vectors.high, shift());
    if (kHasEdges && has(i) && !by_vectors(i)) values = load_elements(i);
    return values;
  }

  [[nodiscard]] FALCHION_DEVICE Bits* element(int i, int e) const {
    return reinterpret_cast<Bits*>(address(i) + e * stride_);
  }
  FALCHION_DEVICE static constexpr int bit_of(int e) { return e % Values::kPerWord * 8 * kSize; }

  /// Of a chunk that the row has. Past the end the last element is loaded again: branches would make loads take turns.
  [[nodiscard]] FALCHION_DEVICE Values load_elements(int i) const {
    Values values{};
    FALCHION_UNROLL
    for (int e = 0; e < W.length; ++e) {
      const uint32_t bits = *element(i, lesser(e, left(i) - 1));
      values.word[e / Values::kPerWord] |= (e < left(i) ? bits : 0) << bit_of(e);
    }
    return values;
  }

  FALCHION_DEVICE void store_elements(int i, const Values& values, int begin, int end) const {
    const uint32_t wanted = ~0U << begin & ~(~0U << greater(lesser(end, left(i)), 0));
    FALCHION_UNROLL
    for (int e = 0; e < W.length; ++e) {
      if (wanted >> e & 1) *element(i, e) = Bits(values.word[e / Values::kPerWord] >> bit_of(e));
    }
  }

  int64_t stride_;
  uint8_t* first_;
  int64_t left_;
  bool starts_row_;
};

/// Loads in flight. Nothing waits for one until it is taken.
template <class T, Walk W>
struct Cursor<T, W>::Request {
  Cursor cursor;
  Vectors vectors[W.chunks];

  FALCHION_DEVICE void ask(int i) { vectors[i] = cursor.start(i); }
  [[nodiscard]] FALCHION_DEVICE Values take(int i) const { return cursor.finish(i, vectors[i]); }

  FALCHION_DEVICE void take_all(Values (&values)[W.chunks]) const {
    FALCHION_UNROLL
    for (int i = 0; i < W.chunks; ++i) values[i] = take(i);
  }
};

}  // namespace falchion::detail
