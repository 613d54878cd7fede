// Brings one operand's part of a tile into shared memory, a step of K at a time, with zeros past the end of K.
//
// After advance(step) that step has been asked of global memory, and the one before it is in shared memory or on its
// way there. advance<true>() has no branch, and serves steps from 1 up to inner_steps().
#pragma once

#include "gemm/portable/integer_run.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm {

/// Where one operand's tile lies at each step.
template <PortableConfig C>
struct Stages {
  uint8_t* first;

  FALCHION_DEVICE uint8_t* operator[](int step) const {
    return first + uint32_t(step) % PortableConfig::kStages * C.stage_bytes();
  }
};

/// Copies lines of memory as they are. They are the operand's rows, or else its columns, which lie in panels of 64 rows
/// for ldmatrix to transpose.
template <PortableConfig C, OperandConfig F, int TileRows>
class AsyncLoader {
  static constexpr int kPerChunk = 16 / C.element_bytes();
  static constexpr int kLines = F.along_k ? TileRows : C.step_columns();
  static constexpr int kLineElements = F.along_k ? C.step_columns() : TileRows;
  static constexpr int kChunks = kLineElements / kPerChunk;
  static constexpr int kLinesAtOnce = C.tile.threads() / kChunks;

 public:
  FALCHION_DEVICE AsyncLoader(const OperandMatrix& matrix, int first_row)
      : stride_(F.along_k ? matrix.operand().data.level[0].stride : matrix.operand().data.column_stride),
        rows_left_(int(matrix.operand().rows) - first_row),
        columns_(int(matrix.operand().columns)),
        from_(matrix.data(first_row) + line() * stride_ + chunk() * 16) {}

  [[nodiscard]] FALCHION_DEVICE int inner_steps() const {
    return rows_left_ >= TileRows ? columns_ / C.step_columns() : 0;
  }

  template <bool Inner>
  FALCHION_DEVICE void advance(int step, Stages<C> stages) const {
    const int column = step * C.step_columns();
    if (!Inner && column >= columns_) return;
    const int lines_left = F.along_k ? rows_left_ : columns_ - column;
    const int elements_left = F.along_k ? columns_ - column : rows_left_;
    const int bytes = lesser(greater(elements_left - chunk() * kPerChunk, 0), kPerChunk) * C.element_bytes();
    const uint8_t* from = from_ + column * (F.along_k ? C.element_bytes() : stride_);
    const uint32_t to = ptx::shared_address(stages[step]) + chunk() / 8 * kLines * PortableConfig::kRowBytes +
                        ptx::swizzled(line(), chunk() % 8 * 16);
    FALCHION_UNROLL
    for (int i = 0; i < kLines; i += kLinesAtOnce, from += kLinesAtOnce * stride_) {
      // A copy whose size is known only at run time costs several instructions more.
      if constexpr (Inner) {
        ptx::copy_async(to + i * PortableConfig::kRowBytes, from);
      } else {
        ptx::copy_async(to + i * PortableConfig::kRowBytes, from, line() + i < lines_left ? bytes : 0);
      }
    }
  }

 private:
  FALCHION_DEVICE static int line() { return int(threadIdx.x / kChunks); }
  FALCHION_DEVICE static int chunk() { return int(threadIdx.x % kChunks); }

  int64_t stride_;
  int rows_left_;
  int columns_;
  const uint8_t* from_;
};

template <OperandConfig F>
using Run = Either<is_integer_format(F.format), IntegerRun<F>,
                   Either<F.access == Access::kPacked, PackedRun<F.format>, PlainRun<F>>>;

/// Takes runs of elements through registers, where they are widened and scaled. The tile always runs along K.
template <PortableConfig C, OperandConfig F, int TileRows>
class WideningLoader {
  static constexpr int kRunsInRow = C.step_columns() / kRun;
  static constexpr int kRunsInTile = TileRows * kRunsInRow;
  static constexpr int kRuns = ceil_div(kRunsInTile, C.tile.threads());

 public:
  /// Rows past the end repeat the last one. Their results are dropped.
  FALCHION_DEVICE WideningLoader(const OperandMatrix& matrix, int first_row) : matrix_(matrix) {
    FALCHION_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      runs_[i].aim(matrix, lesser(first_row + row(i), int(matrix.operand().rows) - 1));
    }
  }

  [[nodiscard]] FALCHION_DEVICE int inner_steps() const { return int(matrix_.operand().columns) / C.step_columns(); }

  /// Registers hold a step from one call to the next, which is the time that memory has to answer.
  template <bool Inner>
  FALCHION_DEVICE void advance(int step, Stages<C> stages) {
    const int steps = ceil_div(int(matrix_.operand().columns), C.step_columns());
    if (Inner || (step >= 1 && step <= steps)) store(step - 1, stages[step - 1]);
    if (!Inner && step >= steps) return;
    FALCHION_UNROLL
    for (int i = 0; i < kRuns; ++i) runs_[i].load(matrix_, step * C.step_columns() + column(i));
  }

 private:
  FALCHION_DEVICE void store(int step, uint8_t* tile) const {
    if (kRunsInTile < C.tile.threads() && threadIdx.x >= kRunsInTile) return;
    FALCHION_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const auto place = [&](int byte) { return tile + ptx::swizzled(row(i), column(i) * C.element_bytes() + byte); };
      if constexpr (C.compute_type == ComputeType::kInt8) {
        *reinterpret_cast<uint64_t*>(place(0)) = runs_[i].bytes();
      } else {
        using T =
            Either<C.element_bytes() == 4, float, Either<C.compute_type == ComputeType::kFloat16, Float16, BFloat16>>;
        using Piece = Chunk<T, 16 / sizeof(T)>;
        float values[kRun];
        runs_[i].widen(matrix_, step * C.step_columns() + column(i), values);
        FALCHION_UNROLL
        for (int first = 0; first < kRun; first += 16 / sizeof(T)) {
          *reinterpret_cast<Piece*>(place(first * sizeof(T))) = Piece::from([&](int j) { return values[first + j]; });
        }
      }
    }
  }

  // Neighbouring threads read neighbouring memory.
  FALCHION_DEVICE static int row(int i) {
    return int(F.along_k ? threadIdx.x / kRunsInRow + i * (C.tile.threads() / kRunsInRow) : threadIdx.x % TileRows);
  }
  FALCHION_DEVICE static int column(int i) {
    return kRun *
           int(F.along_k ? threadIdx.x % kRunsInRow : threadIdx.x / TileRows + i * (C.tile.threads() / TileRows));
  }

  const OperandMatrix& matrix_;
  Run<F> runs_[kRuns];
};

template <PortableConfig C, OperandConfig F, int TileRows>
using Loader = Either<F.access == Access::kAsync, AsyncLoader<C, F, TileRows>, WideningLoader<C, F, TileRows>>;

}  // namespace falchion::detail::gemm
