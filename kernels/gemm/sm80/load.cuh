// From global memory into the ring of stages, by cp.async. Every thread copies, and no copy costs a branch, so the
// copies fill the gaps between a warp's products.
//
// Columns past the end of K arrive as zeros. Rows past the end are left as they are: their results are dropped.
#pragma once

#include "gemm/sm80/schedule.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm::sm80 {

inline constexpr int kCopyBytes = 16;

/// Where a stage keeps `Rows` rows of 64 elements for each step. The swizzle puts the eight rows that a warp reads at
/// once, which are `Spacing` apart, in different banks.
template <int Rows, int ElementBytes, int Spacing>
struct Panels {
  static constexpr int kRows = Rows;
  static constexpr int kElementBytes = ElementBytes;
  static constexpr int kRowBytes = kStepColumns * ElementBytes;
  static constexpr int kBytes = Rows * kRowBytes;

  FALCHION_DEVICE static constexpr uint32_t offset(uint32_t step, uint32_t row, uint32_t byte) {
    return step * kBytes + ((row * kRowBytes + byte) ^ row / Spacing % 8 * kCopyBytes);
  }

  /// An address moved on by constants, whose bits its own row and byte do not have. Most of that is an immediate.
  FALCHION_DEVICE static constexpr uint32_t moved(uint32_t address, int rows, int bytes) {
    const uint32_t distance = offset(0, rows, bytes);
    return (address ^ distance % kLineBytes) + distance / kLineBytes * kLineBytes;
  }
};

template <AmpereConfig C>
using TokenPanels = Panels<C.tile.tokens, 2, 1>;
template <AmpereConfig C>
using WeightPanels = Panels<C.tile.rows, bytes_of(C.weights.element), 2>;

/// Rows that run along K.
template <AmpereTile Tile, class To>
class RowLoader {
  static constexpr int kPerStep = To::kRowBytes / kCopyBytes;
  static constexpr int kPerRow = Tile.steps * kPerStep;
  static constexpr int kRowsAtOnce = Tile.threads() / kPerRow;

 public:
  FALCHION_DEVICE RowLoader(const AmpereOperand& operand, int matrix, int first_row, int end_row, int begin,
                            int columns)
      : stride_(operand.stride),
        rows_left_(lesser(end_row - first_row, To::kRows) - row()),
        copies_left_(columns / (kCopyBytes / To::kElementBytes) - begin * kPerRow - copy()),
        from_(operand.data + matrix * operand.matrix_stride + (first_row + row()) * stride_ +
              int64_t{begin * kPerRow + copy()} * kCopyBytes) {}

  FALCHION_DEVICE void next(uint32_t to, bool wanted) {
    to += To::offset(copy() / kPerStep, row(), copy() % kPerStep * kCopyBytes);
    FALCHION_UNROLL
    for (int i = 0; i < To::kRows; i += kRowsAtOnce) {
      ptx::copy_async_if<kCopyBytes>(wanted && i < rows_left_, To::moved(to, i, 0), from_ + i * stride_,
                                     copies_left_ <= 0);
    }
    from_ += kPerRow * kCopyBytes;
    copies_left_ -= kPerRow;
  }

 private:
  FALCHION_DEVICE static int row() { return int(threadIdx.x / kPerRow); }
  FALCHION_DEVICE static int copy() { return int(threadIdx.x % kPerRow); }

  const int64_t& stride_;
  int rows_left_;
  int copies_left_;
  const uint8_t* from_;
};

/// Weights as plain rows, and after them their block scales, one for each row of each step.
template <AmpereConfig C>
class PlainLoader {
  static constexpr int kScales = C.tile.steps * C.tile.rows;

 public:
  FALCHION_DEVICE PlainLoader(const AmpereParams& params, const Work& work)
      : params_(params),
        rows_(params.weights, work.matrix, work.first_row, params.weights.rows, work.begin, params.columns) {
    if constexpr (C.block_scales()) {
      static_assert(kScales <= C.tile.threads());
      const PerRow& scale = params.weights.scale;
      const int row = lesser(work.first_row + int(threadIdx.x % C.tile.rows), params.weights.rows - 1);
      scales_ = scale.data + work.matrix * scale.matrix_stride + row / params.scale_rows * scale.stride;
      column_ = (work.begin * C.tile.steps + threadIdx.x / C.tile.rows) * kStepColumns;
    }
  }

  FALCHION_DEVICE void next(uint32_t to, bool wanted) {
    rows_.next(to, wanted);
    if constexpr (C.block_scales()) {
      to += C.tile.steps * WeightPanels<C>::kBytes + threadIdx.x * sizeof(float);
      ptx::copy_async_if<sizeof(float)>(wanted && threadIdx.x < kScales, to,
                                        scales_ + column_ / kKBlockColumns * params_.k_block_stride,
                                        column_ >= uint32_t(params_.columns));
      column_ += C.tile.stage_columns();
    }
  }

 private:
  const AmpereParams& params_;
  RowLoader<C.tile, WeightPanels<C>> rows_;
  const uint8_t* scales_ = nullptr;
  uint32_t column_ = 0;
};

/// Packed weights. What a stage takes of each group of rows is contiguous, and is copied as it is.
template <AmpereConfig C>
class UnitLoader {
  static constexpr int kThreads = C.tile.threads() / (C.tile.rows / kGroupRows);  // for each group
  static constexpr int kBytes = C.group_bytes();
  static constexpr int kToSecondStep = C.weights.second_step_offset();

 public:
  /// A group past the end repeats the last one.
  FALCHION_DEVICE UnitLoader(const AmpereParams& params, const Work& work)
      : steps_left_(2 * ceil_div(params.columns, 2 * kStepColumns) - work.begin * C.tile.steps) {
    const AmpereOperand& weights = params.weights;
    const int mine = lesser(work.first_row + group() * kGroupRows, weights.rows - 1) / kGroupRows;
    const int step = work.begin * C.tile.steps;
    from_ = weights.data + work.matrix * weights.matrix_stride + mine * weights.stride +
            int64_t{step / 2} * C.k_block_bytes() + step % 2 * kToSecondStep + byte();
  }

  FALCHION_DEVICE void next(uint32_t to, bool wanted) {
    to += group() * kBytes + byte();
    // The layout's padding makes the steps even, so only a longer stage can pass its end.
    const int bytes_left = lesser(steps_left_, C.tile.steps) * (C.k_block_bytes() / 2) - byte();
    FALCHION_UNROLL
    for (int i = 0; i < kBytes; i += kThreads * kCopyBytes) {
      const bool mine = i + kThreads * kCopyBytes <= kBytes || i + byte() < kBytes;
      ptx::copy_async_if<kCopyBytes>(wanted && mine, to + i, from_ + i, C.tile.steps > 2 && i >= bytes_left);
    }
    from_ += C.tile.steps == 1 && steps_left_ % 2 == 0 ? kToSecondStep : kBytes;
    steps_left_ -= C.tile.steps;
  }

 private:
  FALCHION_DEVICE static int group() { return int(threadIdx.x / kThreads); }
  FALCHION_DEVICE static int byte() { return int(threadIdx.x % kThreads) * kCopyBytes; }

  int steps_left_;
  const uint8_t* from_;
};

/// The ring of stages, for one Work. A stage is named by its address in shared memory.
template <AmpereConfig C>
class Ring {
 public:
  /// Right after a barrier every warp is busy reading the next stage, so refill() waits for a slice, if there are
  /// stages to spare. One of them is then free from the start.
  static constexpr bool kRefillsLate = C.stages > 2;

  /// Starts to fill the stages.
  FALCHION_DEVICE Ring(const AmpereParams& params, const Work& work, uint32_t first)
      : tokens_(params.tokens, work.batch, work.first_token, work.end_token, work.begin, params.columns),
        weights_(params, work),
        to_load_(work.end - work.begin),
        first_(first),
        stage_(first),
        free_(first) {
    FALCHION_ROLLED
    for (int i = 0; i < kAhead; ++i, free_ += C.stage_bytes()) refill();
  }

  /// Waits for the first stage, and tells whether any thread votes yes.
  FALCHION_DEVICE bool open(bool vote) const {
    ptx::wait_for_copies<kAhead - 1>();
    return __syncthreads_or(vote);
  }

  [[nodiscard]] FALCHION_DEVICE uint32_t stage() const { return stage_; }
  [[nodiscard]] FALCHION_DEVICE bool has_stage() const { return to_load_ + kAhead > 0; }

  /// Waits for the next stage. Nobody reads the one before any more.
  FALCHION_DEVICE void advance() {
    ptx::wait_for_copies<C.stages - 2>();
    __syncthreads();
    free_ = stage_;
    stage_ = free_ == first_ + (C.stages - 1) * C.stage_bytes() ? first_ : free_ + C.stage_bytes();
  }

  /// Once for each stage: before its advance() if kRefillsLate, and otherwise after.
  FALCHION_DEVICE void refill() {
    weights_.next(free_ + C.token_bytes(), to_load_ > 0);
    tokens_.next(free_, to_load_ > 0);
    ptx::commit_copies();
    --to_load_;
  }

 private:
  static constexpr int kAhead = C.stages - int{kRefillsLate};

  RowLoader<C.tile, TokenPanels<C>> tokens_;
  Either<C.packed(), UnitLoader<C>, PlainLoader<C>> weights_;
  int to_load_;  // goes on below zero
  uint32_t first_;
  uint32_t stage_;
  uint32_t free_;
};

}  // namespace falchion::detail::gemm::sm80
