// The choice of a GEMM's tile, K split and pipeline depth, by a cost model. Nothing is timed at run time.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/gemm/config.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// All that the choice depends on, of the problem.
struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t batches = 1;
  int64_t groups = 0;
  GemmSide x;
  GemmSide w;
  DType out;
  Activation activation = Activation::kNone;
  GemmStore store;  ///< the best that the result allows
  bool batch_invariant = false;
  bool may_stream = false;    ///< there is a workspace for stream-K's sums
  bool may_sum_long = false;  ///< the precision allows GemmConfig::long_sums

  bool operator==(const GemmShape&) const = default;

  /// All but the tokens and the workspace. Tuning files hold these names.
  [[nodiscard]] std::string name() const;
};

/// All that the choice depends on, of the GPU.
struct GemmMachine {
  static constexpr int kMaxResident = 4;

  int multiprocessors;
  int shared_bytes_per_sm;
  /// clusters[r - 1][s - 1] clusters of s CTAs run at once when an SM holds r CTAs. A cluster must lie within one
  /// group of SMs, and the sizes of those groups differ from chip to chip. In a green context none may fit.
  std::array<std::array<int, kMaxSplit>, kMaxResident> clusters;
  double bytes_per_second = 3.35232e12;  ///< of device memory. This is an H100's, and an H200 has 1.4 times as many

  /// What each of `resident` CTAs can have. The driver keeps 1 KiB for itself in each.
  [[nodiscard]] int shared_bytes(int resident) const { return shared_bytes_per_sm / resident / 1024 * 1024 - 1024; }
};

/// As one H100's driver reports it. It stands in where operators are ranked with no GPU at hand.
inline constexpr GemmMachine kH100{132,
                                   233472,
                                   {{{132, 66, 39, 30, 22, 17, 15, 15},
                                     {264, 132, 79, 62, 47, 39, 32, 30},
                                     {396, 198, 124, 92, 69, 62, 47, 45},
                                     {528, 264, 163, 124, 94, 79, 69, 62}}}};

struct GemmPlan {
  GemmConfig config;
  int split;
  int multicast;
  int resident;  ///< CTAs that share an SM, of this kernel or of the next
  int stages;
  int ctas;
  int prefetch_k_blocks;
  int whole_tiles;  ///< under stream-K, as in StreamParams
  int share;
  float microseconds;  ///< predicted

  [[nodiscard]] std::string name() const;
};

std::span<const GemmTile> gemm_tiles();

inline TileShape tile_shape(const GemmTile& tile) { return {tile.tokens(), tile.weight_rows()}; }

/// Of one matrix. A pair of CTAs counts as one.
struct TileCounts {
  int64_t tokens;
  int64_t rows;
};

TileCounts tile_counts(const GemmShape& shape, const GemmTile& tile, int multicast);

/// So few wait for memory, and gain nothing from stream-K.
inline constexpr int kMostUnstreamedTokens = 64;

/// How a tile's K is shared among CTAs.
enum class KCut : uint8_t {
  kNone,
  kCluster,  ///< equally, over a cluster that has only this tile
  kStream,   ///< wherever one persistent CTA's share of all the k-blocks ends
};

/// The kernel for a tile, if there is one. That does not depend on the number of tokens.
std::optional<GemmConfig> config_for(const GemmShape& shape, const GemmTile& tile, KCut cut = KCut::kNone);
std::string kernel_name(const GemmConfig& config);
std::string label(const GemmSide& side);

/// Every plan that can run a shape with no empty side, the fastest first: with one tile, or for zeros with any.
std::vector<GemmPlan> rank_plans(const GemmShape& shape, const GemmMachine& machine, TileShape only = {});

}  // namespace falchion::detail::cuda
