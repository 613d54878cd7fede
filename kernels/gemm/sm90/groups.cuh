// Finds a tile's group from offsets that only the GPU has seen.
#pragma once

#include "common/gemm/groups.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::gemm {

struct Group {
  int index;  ///< negative past the last tile
  int first_token;
  int end_token;
  int first_tile;
};

/// Each group is cut into tiles of `TileTokens`, which are numbered through all the groups. A whole warp holds a
/// finder, with `Run` groups in each lane, and moves on to the next 32 runs when those are behind it. A move takes a
/// trip to memory and two scans, and a longer run takes more registers.
///
/// An end is raised to those before it and cut to the number of tokens, so no offsets can lead out of bounds.
template <int TileTokens, int Run = 1>
class GroupFinder {
 public:
  /// `tile` must not be less than in the call before.
  FALCHION_DEVICE Group find(const GroupOffsets& offsets, int tile) {
    uint32_t later = __ballot_sync(ptx::kWholeWarp, tile < end_tile_);
    for (; later == 0; later = __ballot_sync(ptx::kWholeWarp, tile < end_tile_)) {
      if (first_group_ + 32 * Run >= offsets.groups) return {-1, 0, 0, 0};
      advance(offsets);
    }
    // Each lane goes back through its run while the group before also ends after the tile.
    Group own{Run - 1, bounds_[Run - 1], bounds_[Run], end_tile_ - tiles(Run - 1)};
    FALCHION_UNROLL
    for (int i = Run - 2; i >= 0; --i) {
      if (tile < own.first_tile) own = {i, bounds_[i], bounds_[i + 1], own.first_tile - tiles(i)};
    }
    const int lane = __ffs(int(later)) - 1;
    return {first_group_ + lane * Run + (Run > 1 ? from(lane, own.index) : 0), from(lane, own.first_token),
            from(lane, own.end_token), from(lane, own.first_tile)};
  }

 private:
  FALCHION_DEVICE static int from(int lane, int value) { return __shfl_sync(ptx::kWholeWarp, value, lane); }

  template <class Combine>
  FALCHION_DEVICE static int scan(int value, Combine combine) {
    FALCHION_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ptx::kWholeWarp, value, distance);
      if (int(threadIdx.x % 32) >= distance) value = combine(value, before);
    }
    return value;
  }

  [[nodiscard]] FALCHION_DEVICE int tiles(int i) const {
    return int(ceil_div(uint32_t(bounds_[i + 1] - bounds_[i]), TileTokens));
  }

  FALCHION_DEVICE void advance(const GroupOffsets& offsets) {
    const int lane = int(threadIdx.x % 32);
    const int tokens_before = from(31, bounds_[Run]);
    const int tiles_before = from(31, end_tile_);
    first_group_ += 32 * Run;
    bounds_[0] = tokens_before;
    FALCHION_UNROLL
    for (int i = 0; i < Run; ++i) {
      const int group = lesser(first_group_ + lane * Run + i, offsets.groups - 1);
      bounds_[i + 1] = lesser(greater(offsets.ends[group * offsets.stride], bounds_[i]), offsets.tokens);
    }
    const int last = scan(bounds_[Run], [](int a, int b) { return greater(a, b); });
    const int previous = __shfl_up_sync(ptx::kWholeWarp, last, 1);
    int own_tiles = 0;
    if (lane > 0) bounds_[0] = previous;
    FALCHION_UNROLL
    for (int i = 0; i < Run; ++i) {
      bounds_[i + 1] = greater(bounds_[i + 1], bounds_[0]);
      own_tiles += tiles(i);
    }
    end_tile_ = tiles_before + scan(own_tiles, [](int a, int b) { return a + b; });
  }

  int first_group_ = -32 * Run;
  int bounds_[Run + 1] = {};  // the tokens at which the lane's groups begin, and the last one ends
  int end_tile_ = 0;
};

}  // namespace falchion::detail::gemm
