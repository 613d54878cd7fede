// What the host tells the Hopper GEMM: constants that it is compiled for, and arguments.
#pragma once

#include "falchion/common/packed_layout.hpp"
#include "falchion/common/tensor_map.hpp"

namespace falchion::detail {

/// How accumulators reach the result.
enum class GemmStore : uint8_t {
  kDirect,  ///< from registers; for any result
  kStaged,  ///< through shared memory and TMA, behind the next tile's work; for aligned 16-bit results
  kReduce,  ///< summed over a cluster that has split K
};

inline constexpr int kMaxSplit = 8;  // the largest portable cluster
inline constexpr int kMaxStages = 16;

/// A CTA computes `tokens` tokens by `64 * warpgroups` weight rows.
struct GemmTile {
  static constexpr int kProducerRegisters = 32;

  int tokens;
  int warpgroups;  ///< that consume
  int steps;       ///< per pipeline stage: 1 or 2
  int resident;    ///< CTAs that an SM's registers must be able to hold

  bool operator==(const GemmTile&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int rows() const { return warpgroups * kGroupRows; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int consumers() const { return warpgroups * kGroupLanes; }

  /// One warp is enough to produce. It comes with the rest of a warpgroup only where the consumers need more than an
  /// even share of the registers, because setmaxnreg moves them between whole warpgroups.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool moves_registers() const {
    constexpr int kBesideAccumulators = 68;
    return even_share(consumers() + 32) < tokens / 2 + kBesideAccumulators;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int threads() const {
    return consumers() + (moves_registers() ? kGroupLanes : 32);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int consumer_registers() const {
    return (even_share(threads()) * (warpgroups + 1) - kProducerRegisters) / warpgroups / 8 * 8;
  }

  /// Registers per thread. Each of an SM's four partitions has 512 for every lane, and holds whole warps.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int even_share(int cta_threads) const {
    return 512 / ceil_div(resident * cta_threads, kGroupLanes) / 8 * 8;
  }
};

/// Shared memory holds, in order: each stage's tokens, the store's buffer, each stage's weights, the barriers.
/// The first two need the 1024-byte alignment of the 128-byte swizzle.
struct GemmConfig {
  Format format;
  DType activation;
  DType out;
  GemmStore store;
  GemmTile tile;

  bool operator==(const GemmConfig&) const = default;

  static constexpr int kTokenRowBytes = 2 * kStepColumns;
  static constexpr int kPieceBytes = 32 * 16;  // a warp's accumulators for eight tokens
  static constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int token_bytes() const {
    return tile.steps * tile.tokens * kTokenRowBytes;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int group_bytes() const {
    return tile.steps * PackedLayout::unit_bytes(format);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int weight_bytes() const { return tile.warpgroups * group_bytes(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_bytes() const { return token_bytes() + weight_bytes(); }

  /// Where a CTA receives its share of the cluster's partial sums.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int pieces() const { return tile.consumers() / 32 * (tile.tokens / 8); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int inbox_bytes() const { return (pieces() + kMaxSplit) * kPieceBytes; }
  /// A large inbox would cost too many stages. It takes over their memory instead, at the price of a cluster barrier.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool inbox_reuses_stages() const { return pieces() > 32; }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int store_bytes() const {
    if (store == GemmStore::kStaged) return tile.tokens * tile.rows() * 2;
    return store == GemmStore::kReduce && !inbox_reuses_stages() ? inbox_bytes() : 0;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int shared_bytes(int stages) const {
    return stages * stage_bytes() + store_bytes() + kBarrierBytes;
  }
};

/// A value for each weight row. A stride of 0 gives all rows the same one.
struct PerRow {
  const uint8_t* data;  ///< null if absent
  int64_t stride;       ///< in bytes
  DType dtype;
};

struct GemmParams {
  TensorMap x;
  TensorMap staged_out;  ///< for GemmStore::kStaged
  const uint8_t* weights;
  const RowSummary* summaries;
  PerRow global_scale;
  PerRow bias;
  uint8_t* out;
  int64_t out_stride;  ///< in bytes
  int m;
  int n;
  int steps;       ///< of the packed layout
  int box_tokens;  ///< rows of x's box: a tile's, or M if that is fewer. Other rows feed only results that are dropped
  int stages;
  int split;
  int prefetch_steps;  ///< of weights, fetched into the L2 while the previous kernel ends
  bool paired_out;     ///< two neighbouring results can be stored as one
};

}  // namespace falchion::detail
