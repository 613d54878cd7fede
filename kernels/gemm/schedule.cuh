// Which work a CTA does. The producer and the consumers each walk the same list, so they need not talk about it.
#pragma once

#include "falchion/common/gemm_params.hpp"

namespace falchion::detail::gemm {

/// One output tile over a range of K. The number of steps is even, and at least two.
struct Work {
  int first_group;  ///< of weight rows
  int first_token;
  int first_step;
  int steps;
};

template <GemmConfig C>
class Schedule {
 public:
  FALCHION_DEVICE explicit Schedule(const GemmParams& params) : params_(params) {}

  /// With K split, a cluster has one tile. Otherwise CTAs are persistent, and take tiles in turn.
  template <class Visit>
  FALCHION_DEVICE void for_each(Visit visit) const {
    if constexpr (kSplit) {
      visit(first());
    } else {
      for (uint32_t index = blockIdx.x; index < row_tiles() * token_tiles(); index += gridDim.x) visit(tile(index));
    }
  }

  [[nodiscard]] FALCHION_DEVICE Work first() const {
    if constexpr (!kSplit) return tile(blockIdx.x);
    Work work = tile(blockIdx.x / params_.split);
    const uint32_t pairs = params_.steps / 2;
    work.first_step = int(pairs * rank() / params_.split * 2);
    work.steps = int(pairs * (rank() + 1) / params_.split * 2) - work.first_step;
    return work;
  }

  /// This CTA's place in its cluster.
  [[nodiscard]] FALCHION_DEVICE int rank() const { return int(blockIdx.x % params_.split); }

  [[nodiscard]] FALCHION_DEVICE uint32_t token_tiles() const { return ceil_div(uint32_t(params_.m), C.tile.tokens); }

 private:
  static constexpr bool kSplit = C.store == GemmStore::kReduce;
  /// Tiles go through the weights with one band of tokens at a time, which stays in the L2 meanwhile.
  static constexpr uint32_t kBandTiles = 1024 / C.tile.tokens;

  [[nodiscard]] FALCHION_DEVICE uint32_t row_tiles() const { return ceil_div(uint32_t(params_.n), C.tile.rows()); }

  [[nodiscard]] FALCHION_DEVICE Work tile(uint32_t index) const {
    const uint32_t band_start = index / (kBandTiles * row_tiles()) * kBandTiles;
    const uint32_t band_tiles = lesser(token_tiles() - band_start, kBandTiles);
    const uint32_t in_band = index - band_start * row_tiles();
    return {.first_group = int(in_band / band_tiles) * C.tile.warpgroups,
            .first_token = int(band_start + in_band % band_tiles) * C.tile.tokens,
            .first_step = 0,
            .steps = params_.steps};
  }

  const GemmParams& params_;
};

}  // namespace falchion::detail::gemm
