// Moves a row that starts anywhere between global memory and a team's chunks, through shared memory.
//
// Global memory sees whole aligned vectors, but for the row's two ends, and a chunk is cut out of two vectors on chip.
// A Cursor does the same in registers. That holds two vectors for each chunk in flight, and stores single elements
// wherever two warps meet.
#pragma once

#include "cursor.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail {

/// Whether a team has the shared memory for its row, and the lanes for the row's ends.
FALCHION_DEVICE constexpr bool is_staged(Spread s) {
  return s.access == RowAccess::kShifted && s.cluster == 1 && !s.streaming && s.threads >= 32 && s.threads <= 256;
}

/// Every thread of the CTA makes the same calls, even if its row does not exist.
template <class T, Spread S>
class StagedRow {
  using Values = Chunk<T, S.length>;
  static constexpr int kSize = sizeof(T);
  static constexpr int kVector = Values::kBytes;
  static constexpr int kSlots = S.chunks * S.threads;
  static_assert(kVector == 16);

 public:
  /// A team waits at three barriers with nothing in flight, so it asks the L2 for the row 4 MB further on.
  static constexpr int kRowsAhead = 4'000'000 / (kSlots * kVector);

  FALCHION_DEVICE StagedRow(const Rows& rows, int64_t row)
      : row_(rows.row(row)),
        bytes_(row < rows.count ? int(rows.width) * kSize : 0),
        shift_(int(reinterpret_cast<uint64_t>(row_) % kVector)) {}

  FALCHION_DEVICE void prefetch() const {
    constexpr int kLine = 128;
    static_assert(S.chunks * kVector <= kLine);
    if (thread() * kLine < bytes_) ptx::prefetch_to_l2(row_ + thread() * kLine);
  }

  /// What lies past the row's end reads as zero.
  FALCHION_DEVICE void load_all(Values (&values)[S.chunks]) const {
    Values* const vectors = buffer();
    const int last = (shift_ + bytes_) / kVector;
    FALCHION_UNROLL
    for (int i = 0; i < S.chunks; ++i) {
      const int vector = slot(i) + 1;
      ptx::copy_async_if<kVector>(vector != last, ptx::shared_address(vectors + vector),
                                  row_ - shift_ + kVector * vector, vector > last);
    }
    ptx::commit_copies();
    // The first vector may begin before the row, and the last end after it. A chunk's worth of lanes takes each.
    if (thread() < (last > 0 ? 2 : 1) * S.length) {
      const int byte = (thread() < S.length ? 0 : kVector * last) + thread() % S.length * kSize - shift_;
      element(vectors, shift_ + byte) = byte >= 0 && byte < bytes_ ? element(row_, byte) : 0;
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
    FALCHION_UNROLL
    for (int i = 0; i < S.chunks; ++i) values[i] = Values::between(vectors[slot(i)], vectors[slot(i) + 1], shift_);
  }

  /// After a barrier that follows load_all(), whose buffer it shares.
  FALCHION_DEVICE void put(int i, const Values& values) const { buffer()[slot(i)] = values; }

  /// Writes the chunks that were put.
  FALCHION_DEVICE void store_all() const {
    Values* const chunks = buffer();
    const int head = -shift_ & (kVector - 1);  // bytes before the first whole vector
    __syncthreads();
    FALCHION_UNROLL
    for (int i = 0; i < S.chunks; ++i) {
      const int start = head + kVector * slot(i);
      if (start + kVector > bytes_) continue;
      *reinterpret_cast<Values*>(row_ + start) = Values::between(chunks[slot(i)], chunks[slot(i) + 1], head);
    }
    // A chunk's worth of lanes for each end.
    const int tail = bytes_ - (bytes_ - head) % kVector;
    const int byte = thread() % S.length * kSize + (thread() < S.length ? 0 : tail);
    if (thread() < 2 * S.length && byte < (thread() < S.length ? lesser(head, bytes_) : bytes_)) {
      element(row_, byte) = element(chunks, byte);
    }
  }

 private:
  FALCHION_DEVICE static int thread() { return int(threadIdx.x % S.threads); }
  FALCHION_DEVICE static int slot(int i) { return i * S.threads + thread(); }

  FALCHION_DEVICE static Values* buffer() {
    __shared__ Values by_team[S.rows][kSlots + 1];
    return by_team[threadIdx.x / S.threads];
  }

  FALCHION_DEVICE static Unsigned<kSize>& element(void* base, int byte) {
    return *reinterpret_cast<Unsigned<kSize>*>(static_cast<uint8_t*>(base) + byte);
  }

  uint8_t* row_;
  int bytes_;
  int shift_;
};

}  // namespace falchion::detail
