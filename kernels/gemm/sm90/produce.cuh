// The producer: one warp that keeps the ring full. One of its lanes drives TMA, and all of them fetch scales.
#pragma once

#include "gemm/sm90/schedule.cuh"
#include "ptx/tma.cuh"

namespace falchion::detail::gemm {

/// One side's stage scales over a tile. The producer shares its issue slots with one warp of each consumer
/// warpgroup, and every instruction of its own delays them, so addresses are computed once for each tile.
///
/// A shared scale is kept once for each 64 rows. On the right, the four of every 16 that a consumer needs lie together.
template <GemmConfig C, bool Left>
class ScaleFeed {
  static constexpr GemmSide kSide = Left ? C.left : C.right;
  static constexpr int kSlots = kSide.scale_slots(Left ? C.tile.height() : C.tile.width);
  static constexpr int kCopies = ceil_div(kSlots, 32);

 public:
  FALCHION_DEVICE ScaleFeed(const SideParams& side, Origin at, int first_k_block)
      : k_block_stride_(side.k_block_stride) {
    const auto scale_row = [&](int row) { return lesser(at.row + row, side.rows - 1) >> side.scale_shift; };
    const PerRow& scales = side.first_scale;
    next_ =
        scales.data + at.matrix * scales.matrix_stride + scale_row(0) * scales.stride + first_k_block * k_block_stride_;
    const int lane = int(threadIdx.x % 32);
    const int row = kSide.scales == StageScales::kShared ? 64 * lane
                    : Left                               ? lane
                                                         : (lane & 17) | (lane & 2) << 2 | (lane & 12) >> 1;
    FALCHION_UNROLL
    for (int i = 0; i < kCopies; ++i) offsets_[i] = (scale_row(row + 32 * i) - scale_row(0)) * int(scales.stride);
  }

  FALCHION_DEVICE void copy_next(const float* to) {
    const int lane = int(threadIdx.x % 32);
    FALCHION_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int slot = 32 * i + lane;
      if (slot < kSlots) ptx::load_word(ptx::shared_address(to + slot), next_ + offsets_[i]);
    }
    next_ += k_block_stride_;
  }

 private:
  const uint8_t* next_;
  int64_t k_block_stride_;
  int offsets_[greater(kCopies, 1)];
};

template <GemmConfig C>
class Producer {
  static constexpr int kKBlockBytes = C.left_bytes(kKBlockColumns) / C.tile.warpgroups;
  static constexpr int kSummaryBytes = kGroupRows * sizeof(RowSummary);
  static constexpr int kBoxRows = 64;  // of a transposed operand

  /// The address of each warpgroup's next packed weights.
  struct Units {
    const uint8_t* next[C.tile.warpgroups];

    FALCHION_DEVICE void advance(int bytes) {
      FALCHION_UNROLL
      for (const uint8_t*& units : next) units += bytes;
    }
  };

 public:
  FALCHION_DEVICE Producer(const GemmParams& params, SharedMemory<C> shared)
      : params_(params),
        shared_(shared),
        schedule_(params),
        left_policy_(params.weights_read_once ? ptx::CachePolicy::read_once() : ptx::CachePolicy::normal()) {}

  /// What needs neither the barriers nor the previous kernel's end. A group's weights are not known until then.
  FALCHION_DEVICE void prefetch() const {
    ptx::prefetch_map(params_.right_map);
    if constexpr (!C.packed()) ptx::prefetch_map(params_.left_map);
    if constexpr (!C.grouped && !C.tile.tokens_left) {
      if (!schedule_.has_gate() && ptx::elect_one()) prefetch_weights(schedule_.first());
    }
  }

  FALCHION_DEVICE void run() const {
    Ring<C> ring(params_, shared_);
    schedule_.for_each([&](const Work<C>& work) {
      Units units = units_of(work);
      ScaleFeed<C, true> left_scales(params_.left, work.left(), work.first_k_block);
      ScaleFeed<C, false> right_scales(params_.right, work.right(), work.first_k_block);
      if (C.packed() && C.summary_bytes() == 0 && ptx::elect_one()) prefetch_summaries(work.weights);
      ptx::wait_for_previous_kernel();
      const int begin = work.first_k_block * kKBlockColumns;
      const int end = begin + work.k_blocks * kKBlockColumns;
      FALCHION_ROLLED
      for (int column = begin; column < end; column += C.stage_columns()) {
        const int stage = ring.next_to_fill();
        if (ptx::elect_one()) {
          const int summary_bytes = column == begin ? C.summary_bytes() : 0;
          shared_.full(stage).arrive_and_expect(params_.stage_bytes + summary_bytes);
          if (summary_bytes > 0) load_summaries(work.weights, stage);
          load_left(work.left(), units, column, stage);
          load_right(work.right(), column, stage);
        }
        units.advance(stage_stride(column));
        if constexpr (C.has_stage_scales()) {
          left_scales.copy_next(shared_.left_scales(stage));
          right_scales.copy_next(shared_.right_scales(stage));
          ptx::arrive_after_words(shared_.full(stage));
        }
      }
    });
    // From here on this kernel leaves device memory idle, and the next one's prefetch can use it.
    ptx::let_next_kernel_start();
    if (multicast_size<C>(params_) > 1) ring.drain();
  }

 private:
  /// From the packed weights of the stage that begins at `column` to the next one's.
  FALCHION_DEVICE static int stage_stride(int column) {
    if constexpr (!C.packed() || C.stage_columns() == kKBlockColumns) return kKBlockBytes;
    return column % kKBlockColumns == 0 ? C.left.second_step_offset() : kKBlockBytes - C.left.second_step_offset();
  }

  /// For consumers that load these themselves. Some cannot begin a tile without them.
  FALCHION_DEVICE void prefetch_summaries(Origin at) const {
    FALCHION_UNROLL
    for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
      ptx::prefetch_to_l2(summaries(at, warpgroup), kSummaryBytes, left_policy_);
    }
  }

  FALCHION_DEVICE void load_summaries(Origin at, int stage) const {
    FALCHION_UNROLL
    for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
      const uint32_t to = ptx::shared_address(shared_.summaries(stage)) + warpgroup * kSummaryBytes;
      ptx::load_bytes(to, summaries(at, warpgroup), kSummaryBytes, shared_.full(stage));
    }
  }

  /// Under PDL the previous kernel may still be writing the weights, so they are fetched into the L2 and no further.
  FALCHION_DEVICE void prefetch_weights(const Work<C>& work) const {
    Units units = units_of(work);
    const Origin at = work.weights;
    FALCHION_ROLLED
    for (int k_block = 0; k_block < lesser(work.k_blocks, params_.prefetch_k_blocks); ++k_block) {
      if constexpr (C.packed()) {
        FALCHION_UNROLL
        for (const uint8_t* from : units.next) ptx::prefetch_to_l2(from, kKBlockBytes, left_policy_);
        units.advance(kKBlockBytes);
      } else {
        for_each_box<C.left, C.tile.height(), kKBlockColumns>(
            at, (work.first_k_block + k_block) * kKBlockColumns, 0, C.tile.height(),
            [&](ptx::Corner corner, int) { ptx::prefetch_to_l2(params_.left_map, corner, left_policy_); });
      }
    }
  }

  [[nodiscard]] FALCHION_DEVICE const uint8_t* matrix(Origin at) const {
    return params_.packed + at.matrix * params_.packed_stride;
  }

  [[nodiscard]] FALCHION_DEVICE const uint8_t* summaries(Origin at, int warpgroup) const {
    return matrix(at) + params_.summaries_offset + group(at, warpgroup) * kSummaryBytes;
  }

  /// A warpgroup past the last row repeats the last group, and its results are dropped.
  [[nodiscard]] FALCHION_DEVICE int64_t group(Origin at, int warpgroup) const {
    return lesser(uint32_t(at.row) / kGroupRows + warpgroup, uint32_t(params_.left.rows - 1) / kGroupRows);
  }

  [[nodiscard]] FALCHION_DEVICE Units units_of(const Work<C>& work) const {
    Units units;
    FALCHION_UNROLL
    for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
      const int64_t k_block = group(work.weights, warpgroup) * params_.k_blocks + work.first_k_block;
      units.next[warpgroup] = matrix(work.weights) + k_block * kKBlockBytes;
    }
    return units;
  }

  /// Calls visit(corner, offset in the stage) for the boxes that hold rows `first` to `end` of a tile.
  template <GemmSide Side, int Rows, int Columns, class Visit>
  FALCHION_DEVICE static void for_each_box(Origin at, int column, int first, int end, Visit visit) {
    constexpr int kLineColumns = kLineBytes / bytes_of(Side.element);
    FALCHION_UNROLL
    for (int line = 0; line < Columns / kLineColumns; ++line) {
      const int k = column + line * kLineColumns;
      if constexpr (Side.feed == Feed::kTile) {
        visit({k, at.row + first, at.matrix}, (line * Rows + first) * kLineBytes);
      } else {
        for (int row = first; row < end; row += kBoxRows) {
          visit({at.row + row, k, at.matrix}, (line * Rows + row) * kLineBytes);
        }
      }
    }
  }

  FALCHION_DEVICE void load_left(Origin at, const Units& units, int column, int stage) const {
    if constexpr (C.packed()) {
      FALCHION_UNROLL
      for (int warpgroup = 0; warpgroup < C.tile.warpgroups; ++warpgroup) {
        constexpr int kBytes = C.left_bytes() / C.tile.warpgroups;
        const uint32_t to = ptx::shared_address(shared_.left(stage, warpgroup));
        if (params_.weights_read_once) {
          ptx::load_bytes(to, units.next[warpgroup], kBytes, shared_.full(stage), left_policy_);
        } else {
          ptx::load_bytes(to, units.next[warpgroup], kBytes, shared_.full(stage));
        }
      }
    } else {
      const uint32_t to = ptx::shared_address(shared_.left(stage, 0));
      for_each_box<C.left, C.tile.height(), C.stage_columns()>(
          at, column, 0, C.tile.height(), [&](ptx::Corner corner, int offset) {
            const ptx::Barrier full = shared_.full(stage);
            if (!params_.weights_read_once) return ptx::load_box(to + offset, params_.left_map, corner, full);
            ptx::load_box(to + offset, params_.left_map, corner, full, left_policy_);
          });
    }
  }

  FALCHION_DEVICE void load_right(Origin at, int column, int stage) const {
    const bool multicasts = multicast_size<C>(params_) > 1;
    const int rows = multicasts ? C.tile.width / 2 : C.tile.width;
    const int first = multicasts ? schedule_.rank() * rows : 0;
    const uint32_t to = ptx::shared_address(shared_.right(stage));
    for_each_box<C.right, C.tile.width, C.stage_columns()>(
        at, column, first, first + rows, [&](ptx::Corner corner, int offset) {
          if (multicasts) return ptx::multicast_box(to + offset, params_.right_map, corner, shared_.full(stage));
          ptx::load_box(to + offset, params_.right_map, corner, shared_.full(stage));
        });
  }

  const GemmParams& params_;
  SharedMemory<C> shared_;
  Schedule<C> schedule_;
  ptx::CachePolicy left_policy_;
};

}  // namespace falchion::detail::gemm
