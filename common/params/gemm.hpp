// The arguments of the Hopper GEMM. Strides are in bytes.
#pragma once

#include "common/gemm/config.hpp"
#include "common/gemm/divisor.hpp"
#include "common/gemm/epilogue.hpp"
#include "common/gemm/groups.hpp"
#include "common/params/tensor_map.hpp"

namespace falchion::detail {

/// A value for each row of a stack of matrices. A stride of 0 repeats one.
struct PerRow {
  const uint8_t* data;  ///< null if absent
  int64_t stride;
  int64_t matrix_stride;
  DType dtype;
};

struct SideParams {
  int rows;
  int scale_shift;     ///< a row's stage scales are those of row >> scale_shift
  PerRow scale;        ///< applies to the finished accumulators
  PerRow first_scale;  ///< the stage scale of the first k-block. Its stride is below 2^22 in magnitude
  int64_t k_block_stride;
};

struct ResultParams {
  uint8_t* data;
  int64_t column_stride;
  int64_t stride;
  int64_t matrix_stride;
  bool paired;  ///< two neighbouring results can be stored as one
};

/// A kernel does nothing unless a flag, if it is given one, has this value.
struct Gate {
  const int* flag;
  int value;
};

/// Stream-K. The k-blocks of the tiles after the whole ones form one list, of which each cluster takes a share.
struct StreamParams {
  uint32_t whole_tiles;
  uint32_t share;
  float* partials;  ///< a tile of accumulators for each CTA
  uint64_t* flags;  ///< one for each consumer warp
  /// What a raised flag holds. It is random and is never left behind, so the workspace needs no clearing.
  uint64_t password;
};

struct GemmParams {
  TensorMap left_map;
  TensorMap right_map;
  TensorMap out_map;  ///< for GemmStore::kStaged

  int k_blocks;
  int stages;
  int stage_bytes;  ///< that TMA brings. The right box stops at the last row: others feed only results that are dropped
  Divisor split;    ///< CTAs that share a tile under split-K, or else 1
  int multicast;    ///< 2 if two CTAs share the loads of the right operand, or else 1
  int prefetch_k_blocks;  ///< of weights, fetched into the L2 while the previous kernel ends
  bool weights_read_once;
  bool weight_for_each_batch;
  bool may_round;  ///< MXFP8 weights, to multiply them under one exponent

  // Of each matrix. With multicast, two tiles of the left operand count as one.
  uint32_t token_tiles;
  Divisor row_tiles;
  uint32_t band_tiles;
  uint32_t batches;
  GroupOffsets groups;
  StreamParams stream;

  const uint8_t* packed;
  int64_t packed_stride;
  int64_t summaries_offset;

  SideParams left;
  SideParams right;
  PerRow bias;
  ResultParams out;
  Gate gate;  ///< for FP8 products without groups
  float swiglu_limit;
};

struct ProgramParams {
  GemmParams gemm;
  /// A reduction's tensor here holds its partial results, one for each patch along a reduced axis.
  EpilogueOperands epilogue;
};

struct Fp8PrepassParams {
  static constexpr int kKBlocks = 4;  // for each CTA

  const uint8_t* packed;
  PackedLayout layout;
  PerRow global_scale;
  uint8_t* codes;
  int64_t pitch;
  float* scales;
  int* all_fit;  ///< set to 1 if every row's exponent range fits FP8, and to 0 if not
};

}  // namespace falchion::detail
