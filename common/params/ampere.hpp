// What the host tells the GEMM for sm_80 and later: constants that it is compiled for, and arguments.
#pragma once

#include "common/params/gemm.hpp"

namespace falchion::detail {

/// A CTA's warps divide its tile by weight rows and by tokens, and then a stage by its steps of 64 columns.
struct AmpereTile {
  int tokens;
  int rows;
  int warp_tokens;
  int warp_rows;
  int steps;     ///< in a stage
  int resident;  ///< the most CTAs that an SM has room for

  bool operator==(const AmpereTile&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int token_warps() const { return tokens / warp_tokens; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int row_warps() const { return rows / warp_rows; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int threads() const { return 32 * row_warps() * token_warps() * steps; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_columns() const { return steps * kStepColumns; }

  /// One mma.sync multiplies a strip of 16 weight rows by an octet of 8 tokens.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int strips() const { return warp_rows / 16; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int octets() const { return warp_tokens / 8; }

  /// The accumulators leave through the stages' memory, which has room for 64 of each thread's at a time.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int pass_tokens() const {
    return tokens / ceil_div(4 * strips() * octets(), 64);
  }
  /// Four floats of padding put a warp's tokens in different banks.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int sums_pitch() const { return rows + 4; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int sums_bytes() const {
    return steps * pass_tokens() * sums_pitch() * int{sizeof(float)};
  }
  /// A scale and a bias for each weight row, and a scale for each token.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int scale_bias_bytes() const {
    return round_up((2 * rows + tokens) * int{sizeof(float)}, kLineBytes);
  }
};

/// Shared memory holds the scales and biases, and then the stages. A stage holds tokens, and then weights.
struct AmpereConfig {
  DType tokens;
  GemmSide weights;  ///< packed, or a tile. Its stage scales, if it has any, are kEach
  AmpereTile tile;
  int stages;
  bool grouped = false;

  bool operator==(const AmpereConfig&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool packed() const { return weights.feed == Feed::kPacked; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool integers() const {
    return packed() && is_integer_format(weights.format);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool may_overflow() const {
    return integers() && tokens == DType::kFloat16;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool mx() const { return packed() && info_of(weights.format).is_mx(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool block_scales() const {
    return weights.scales != StageScales::kNone;
  }

  /// Of a group of 64 packed rows: two steps, and what a stage holds.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int k_block_bytes() const {
    return weights.step_bytes() + weights.second_step_offset();
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int group_bytes() const {
    return tile.steps == 1 ? weights.step_bytes() : tile.steps / 2 * k_block_bytes();
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int token_bytes() const { return tile.steps * tile.tokens * kLineBytes; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int weight_bytes() const {
    if (packed()) return tile.rows / kGroupRows * group_bytes();
    return tile.steps * tile.rows *
           (kStepColumns * bytes_of(weights.element) + (block_scales() ? int{sizeof(float)} : 0));
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_bytes() const {
    return round_up(token_bytes() + weight_bytes(), kLineBytes);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int shared_bytes() const {
    return tile.scale_bias_bytes() + greater(stages * stage_bytes(), tile.sums_bytes());
  }
};

/// A stack of matrices. Strides are in bytes.
struct AmpereOperand {
  const uint8_t* data;
  int64_t stride;  ///< from one row to the next, or if packed from one group of rows
  int64_t matrix_stride;
  int rows;
  PerRow scale;
};

struct AmpereParams {
  AmpereOperand tokens;
  AmpereOperand weights;
  int columns;
  int depth;  ///< how many stages' columns cover K

  int scale_rows;          ///< weight rows under one scale
  int64_t k_block_stride;  ///< of block scales
  int64_t summaries_offset;

  // Of each matrix.
  uint32_t token_tiles;
  uint32_t row_tiles;
  uint32_t band_tiles;
  uint32_t tiles;  ///< of all batches
  GroupOffsets groups;
  StreamParams stream;  ///< it counts in stages, and has one flag for each CTA
  uint32_t list_pitch;  ///< from one tile to the next in its list: `depth`, which split-K rounds up to whole shares

  PerRow bias;
  ResultParams out;  ///< `paired` means that any four results from a multiple of four on can be stored as one
  DType out_dtype;
  Activation activation;
  float swiglu_limit;
};

}  // namespace falchion::detail
