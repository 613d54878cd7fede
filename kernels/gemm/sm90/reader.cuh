// What every main loop has: a consumer's view of the ring, and its accumulators.
//
// Accumulator 4j + 2h + c of lane l belongs to the lane's left row h, and to right row 8j + 2(l%4) + c.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace falchion::detail::gemm {

using ptx::Fragment;

template <GemmConfig C>
using Accumulators = float[C.tile.width / 2];

/// A consumer thread's place in the tile.
template <GemmConfig C>
struct ConsumerThread {
  int warpgroup;
  int lane;  ///< of 128

  FALCHION_DEVICE static ConsumerThread of(int warp) {
    const int lane = ptx::kept(int(threadIdx.x % kGroupLanes));
    __builtin_assume(lane >= 0 && lane < kGroupLanes);
    return {warp / 4, lane};
  }

  /// Among its warpgroup's 64. The packed layout gives a thread two neighbours, where wgmma's own are eight apart.
  [[nodiscard]] FALCHION_DEVICE int left_row(int h) const {
    return C.packed() ? lane / 4 * 2 + h : lane / 32 * 16 + lane % 32 / 4 + 8 * h;
  }

  /// Reads the thread's index again, so that addresses made from it are not kept in registers through the main loop.
  [[nodiscard]] FALCHION_DEVICE ConsumerThread anew() const {
    return C.tile.width >= 64 && C.store != GemmStore::kReduce
               ? ConsumerThread{warpgroup, int(ptx::thread_index_anew() % kGroupLanes)}
               : *this;
  }

  FALCHION_DEVICE void sync() const { ptx::sync_threads(1 + warpgroup, kGroupLanes); }
  [[nodiscard]] FALCHION_DEVICE bool any(bool vote) const { return ptx::any_thread(1 + warpgroup, kGroupLanes, vote); }
};

/// One side's tile in a stage.
template <GemmSide Side, int Rows>
struct StageTile {
  using Descriptor = ptx::TileDescriptor<Side.feed == Feed::kTransposed>;

  Descriptor start;

  [[nodiscard]] FALCHION_DEVICE Descriptor slice(int index, int first_row = 0) const {
    constexpr int kPerLine = kLineBytes / kSliceBytes;
    constexpr int kStride = Side.feed == Feed::kTransposed ? 16 * kLineBytes : kSliceBytes;
    return start.plus((index / kPerLine * Rows + first_row) * kLineBytes + index % kPerLine * kStride);
  }
};

template <GemmConfig C>
struct Reader {
  using Right = TypeOf<C.right.element>;
  using LeftTile = StageTile<C.left, C.tile.height()>;
  using RightTile = StageTile<C.right, C.tile.width>;

  static constexpr int kSlices = C.stage_columns() * sizeof(Right) / kSliceBytes;
  static constexpr int kStagesPerKBlock = kKBlockColumns / C.stage_columns();

  SharedMemory<C> shared;
  Ring<C> ring;
  ConsumerThread<C> thread;
  // Of the first stage, so that the main loop finds any other in one instruction.
  uint32_t first_left = ptx::kept(ptx::shared_address(shared.left(0, thread.warpgroup)));
  ptx::TileAddress first_left_tile = ptx::TileAddress::of(first_left);
  ptx::TileAddress first_right_tile = ptx::TileAddress::of(ptx::shared_address(shared.right(0)));

  [[nodiscard]] FALCHION_DEVICE const uint8_t* left(int stage) const {
    return ptx::shared_pointer<uint8_t>(first_left + stage * shared.kLeftStride);
  }
  [[nodiscard]] FALCHION_DEVICE RightTile right(int stage) const {
    return {RightTile::Descriptor::template at<C.tile_bytes()>(first_right_tile, stage)};
  }
  [[nodiscard]] FALCHION_DEVICE LeftTile left_tile(int stage) const {
    return {LeftTile::Descriptor::template at<C.tile_bytes()>(first_left_tile, stage)};
  }

  /// The stage scale of the thread's left row h.
  [[nodiscard]] FALCHION_DEVICE float left_scale(int stage, int h) const {
    const bool each = C.left.scales == StageScales::kEach;
    return shared.left_scales(stage)[each ? thread.warpgroup * kGroupRows + thread.left_row(h) : thread.warpgroup];
  }
};

}  // namespace falchion::detail::gemm
