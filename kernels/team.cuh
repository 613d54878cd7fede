// The threads that share a row: part of a warp when it is short, and a cluster of CTAs when it is long.
#pragma once

#include "cursor.cuh"
#include "ptx/cluster.cuh"

namespace falchion::detail {

// What a team can agree on. Zero is neutral in each.

struct Sum {
  FALCHION_DEVICE float operator()(float a, float b) const { return a + b; }
  FALCHION_DEVICE float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

/// Of magnitudes. NaN wins.
struct Peak {
  FALCHION_DEVICE float operator()(float a, float b) const { return float_of(greater(bits_of(a), bits_of(b))); }
};

FALCHION_DEVICE float from_lane(float value, int distance) { return __shfl_xor_sync(ptx::kWholeWarp, value, distance); }
FALCHION_DEVICE float2 from_lane(float2 value, int distance) {
  return {from_lane(value.x, distance), from_lane(value.y, distance)};
}

/// Combines the values of each `Lanes` neighbours, for all of them.
template <int Lanes, class Value, class Combine>
FALCHION_DEVICE Value across_lanes(Value value, Combine combine) {
  FALCHION_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value = combine(value, from_lane(value, distance));
  return value;
}

/// Every thread of the CTA constructs one, and makes the same calls of it, even if its row does not exist.
template <Spread S, class Value = float>
class Team {
  static constexpr int kWarps = ceil_div(S.threads, 32);  // per row and CTA
  static constexpr int kPartials = kWarps * S.cluster;

 public:
  /// Double-buffered, which is enough: no thread can get two rounds ahead of one that is still reading.
  struct Shared {
    uint64_t barrier[2];
    Value partial[2][S.rows][kPartials];
  };

  /// The first half of the cluster barrier comes here, so that loading the row hides it.
  FALCHION_DEVICE explicit Team(Shared& shared) : shared_(shared) {
    if constexpr (S.cluster > 1) {
      if (threadIdx.x == 0) {
        barrier(0).init(1);
        barrier(1).init(1);
        ptx::publish_barriers();
      }
      __syncwarp();
      ptx::cluster_arrive();
    }
  }

  /// This CTA's or cluster's place in the grid.
  FALCHION_DEVICE static int64_t group() { return blockIdx.x / S.cluster; }
  FALCHION_DEVICE static int64_t groups() { return gridDim.x / S.cluster; }

  /// This thread's place, when its CTA takes the rows from `S.rows * turn` on.
  FALCHION_DEVICE static Place place(const Rows& rows, int64_t turn = group()) {
    const int member = int(blockIdx.x % S.cluster * S.threads + threadIdx.x % S.threads);
    return Place::in(rows, turn * S.rows + threadIdx.x / S.threads, member * S.length);
  }

  /// Calls visit(column) for each part of a row that the team can hold at once.
  template <class Visit>
  FALCHION_DEVICE static void sweep(int64_t width, Visit visit) {
    if constexpr (S.streaming) {
      for (int64_t column = 0; column < width; column += S.walk().columns()) visit(column);
    } else {
      visit(0);
    }
  }

  /// Combines a value from each thread of the row, for all of them, in an order that depends on S alone.
  template <class Combine>
  FALCHION_DEVICE Value agree(Value value, Combine combine) {
    value = across_lanes<lesser(S.threads, 32)>(value, combine);
    if constexpr (kPartials == 1) return value;

    const int lane = int(threadIdx.x % 32);
    const int side = round_ % 2;
    Value* const partials = shared_.partial[side][threadIdx.x / S.threads];
    Value* const mine = partials + blockIdx.x % S.cluster * kWarps + threadIdx.x % S.threads / 32;
    if constexpr (S.cluster > 1) {
      if (round_ == 0) ptx::cluster_wait();
      if (threadIdx.x == 0) barrier(side).arrive_and_expect(kPartials * int{sizeof(Value)});
      if (lane < S.cluster) ptx::send(lane, ptx::shared_address(mine), barrier(side), value);
      barrier(side).wait_for_cluster(round_ / 2 % 2);
    } else {
      if (lane == 0) *mine = value;
      __syncthreads();
    }
    ++round_;

    // A few values are quicker to read than to shuffle.
    constexpr int kReaders = kPartials <= 8 ? 1 : 32;
    Value total{};
    FALCHION_UNROLL
    for (int i = 0; i < kPartials; i += kReaders) {
      if (i + lane % kReaders < kPartials) total = combine(total, partials[i + lane % kReaders]);
    }
    return across_lanes<kReaders>(total, combine);
  }

 private:
  [[nodiscard]] FALCHION_DEVICE ptx::Barrier barrier(int side) const {
    return {ptx::shared_address(&shared_.barrier[side])};
  }

  Shared& shared_;
  uint32_t round_ = 0;
};

}  // namespace falchion::detail
