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
/// finder, with one group in each lane, and moves on 32 groups at a time.
///
/// An end is raised to those before it and cut to the number of tokens, so no offsets can lead out of bounds.
template <int TileTokens>
class GroupFinder {
 public:
  /// `tile` must not be less than in the call before.
  FALCHION_DEVICE Group find(const GroupOffsets& offsets, int tile) {
    uint32_t later = __ballot_sync(ptx::kWholeWarp, tile < end_tile_);
    for (; later == 0; later = __ballot_sync(ptx::kWholeWarp, tile < end_tile_)) {
      if (first_group_ + 32 >= offsets.groups) return {-1, 0, 0, 0};
      advance(offsets);
    }
    const int lane = __ffs(int(later)) - 1;
    const int first_token = from(lane, first_token_);
    const int end_token = from(lane, end_token_);
    return {first_group_ + lane, first_token, end_token,
            from(lane, end_tile_) - ceil_div(end_token - first_token, TileTokens)};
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

  FALCHION_DEVICE void advance(const GroupOffsets& offsets) {
    const int lane = int(threadIdx.x % 32);
    const int tokens_before = from(31, end_token_);
    const int tiles_before = from(31, end_tile_);
    first_group_ += 32;
    const int given = first_group_ + lane < offsets.groups ? offsets.ends[(first_group_ + lane) * offsets.stride] : 0;
    end_token_ =
        scan(lesser(greater(given, tokens_before), offsets.tokens), [](int a, int b) { return greater(a, b); });
    const int previous = __shfl_up_sync(ptx::kWholeWarp, end_token_, 1);
    first_token_ = lane == 0 ? tokens_before : previous;
    end_tile_ =
        tiles_before + scan(ceil_div(end_token_ - first_token_, TileTokens), [](int a, int b) { return a + b; });
  }

  int first_group_ = -32;
  int first_token_ = 0;
  int end_token_ = 0;
  int end_tile_ = 0;
};

}  // namespace falchion::detail::gemm
