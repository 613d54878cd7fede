// Which work a CTA does. The producer and the consumers each walk the same list, so they exchange no messages.
#pragma once

#include "gemm/sm90/groups.cuh"
#include "gemm/sm90/pipeline.cuh"
#include "ptx/registers.cuh"

namespace falchion::detail::gemm {

/// Where a tile begins in one operand.
struct Origin {
  int matrix;
  int row;
};

/// One tile of the result, over one k-block or more.
template <GemmConfig C>
struct Work {
  Origin tokens;
  Origin weights;
  int end_token;  ///< of the matrix or the group
  int first_k_block;
  int k_blocks;

  [[nodiscard]] FALCHION_DEVICE Origin left() const { return C.tile.tokens_left ? tokens : weights; }
  [[nodiscard]] FALCHION_DEVICE Origin right() const { return C.tile.tokens_left ? weights : tokens; }
};

template <GemmConfig C>
class Schedule {
 public:
  FALCHION_DEVICE explicit Schedule(const GemmParams& params) : params_(params) {}

  /// By whole warps. Under split-K, a cluster has one tile at most. Otherwise CTAs are persistent, and take tiles in
  /// turn. Unless offsets or a gate are needed, the first visit may come before the previous kernel has ended.
  template <class Visit>
  FALCHION_DEVICE void for_each(Visit visit) const {
    if (has_gate()) {
      ptx::wait_for_previous_kernel();
      if (ptx::uniform(*params_.gate.flag) != params_.gate.value) return;
    }
    if constexpr (C.grouped) {
      ptx::wait_for_previous_kernel();
      // A few tokens among hundreds of groups would wait for little but the search.
      GroupFinder<C.tile.tokens(), (C.tile.width > 8 ? 1 : C.widens() ? 4 : 8)> finder;
      for (uint32_t index = kSplit ? blockIdx.x / params_.split : blockIdx.x;; index += gridDim.x) {
        const Group group = finder.find(params_.groups, int(index / params_.row_tiles));
        if (group.index < 0) return;
        Work<C> work = tile(index - group.first_tile * row_tiles(),
                            ceil_div(uint32_t(group.end_token - group.first_token), C.tile.tokens()));
        work.tokens.row += group.first_token;
        work.weights.matrix = group.index;
        work.end_token = group.end_token;
        if constexpr (kSplit) return visit(part_of(work));
        visit(work);
      }
    } else if constexpr (kSplit) {
      visit(first());
    } else if constexpr (C.stream_k) {
      stream(visit);
    } else {
      for (uint32_t index = in_clusters(blockIdx.x); index < tiles(); index += in_clusters(gridDim.x))
        visit(of_batch(index));
    }
  }

  [[nodiscard]] FALCHION_DEVICE bool has_gate() const { return C.in_fp8() && !C.grouped && params_.gate.flag; }

  /// Without groups every CTA has work.
  [[nodiscard]] FALCHION_DEVICE Work<C> first() const
    requires(!C.grouped)
  {
    if constexpr (kSplit) return part_of(of_batch(blockIdx.x / params_.split));
    if constexpr (C.stream_k) return streamed(in_clusters(blockIdx.x), end_of_share());
    return of_batch(in_clusters(blockIdx.x));
  }

  /// This CTA's place in its cluster.
  [[nodiscard]] FALCHION_DEVICE int rank() const {
    return int(kSplit ? blockIdx.x % params_.split : blockIdx.x & (multicast_size<C>(params_) - 1));
  }

 private:
  static constexpr bool kSplit = C.store == GemmStore::kReduce;

  [[nodiscard]] FALCHION_DEVICE uint32_t in_clusters(uint32_t ctas) const {
    return ctas >> (multicast_size<C>(params_) - 1);
  }

  [[nodiscard]] FALCHION_DEVICE uint32_t row_tiles() const { return params_.row_tiles.value; }

  [[nodiscard]] FALCHION_DEVICE uint32_t tiles() const { return params_.batches * params_.token_tiles * row_tiles(); }

  /// Stream-K: whole tiles first, then this CTA's share of the rest. The share is taken from its end, so that the
  /// partial sums that a later CTA waits for are sent early.
  template <class Visit>
  FALCHION_DEVICE void stream(Visit visit) const {
    const uint32_t whole_tiles = params_.stream.whole_tiles;
    uint32_t end = end_of_share();
    for (uint32_t index = in_clusters(blockIdx.x); index < whole_tiles || end > start_of_share();
         index += in_clusters(gridDim.x)) {
      const Work<C> work = streamed(index, end);
      if (index >= whole_tiles) end -= work.k_blocks;
      visit(work);
    }
  }

  [[nodiscard]] FALCHION_DEVICE uint32_t start_of_share() const {
    return in_clusters(blockIdx.x) * params_.stream.share;
  }

  [[nodiscard]] FALCHION_DEVICE uint32_t end_of_share() const {
    return lesser(start_of_share() + params_.stream.share, (tiles() - params_.stream.whole_tiles) * params_.k_blocks);
  }

  /// The whole tile of that index, or past those the last piece of what is left of the share.
  [[nodiscard]] FALCHION_DEVICE Work<C> streamed(uint32_t index, uint32_t end) const {
    const uint32_t whole_tiles = params_.stream.whole_tiles;
    const uint32_t k_blocks = params_.k_blocks;
    const uint32_t last = (end - 1) / k_blocks;
    Work<C> work = of_batch(index < whole_tiles ? index : whole_tiles + last);
    if (index >= whole_tiles) {
      const uint32_t start = greater(last * k_blocks, start_of_share());
      work.first_k_block = int(start - last * k_blocks);
      work.k_blocks = int(end - start);
    }
    return work;
  }

  [[nodiscard]] FALCHION_DEVICE Work<C> part_of(Work<C> work) const {
    const auto start = [&](int rank) { return int(uint32_t(params_.k_blocks) * rank / params_.split); };
    work.first_k_block = ptx::kept(start(rank()));
    work.k_blocks = ptx::kept(start(rank() + 1) - work.first_k_block);
    return work;
  }

  [[nodiscard]] FALCHION_DEVICE Work<C> of_batch(uint32_t index) const {
    const uint32_t tiles = params_.token_tiles * row_tiles();
    const uint32_t batch = index < tiles ? 0 : index / tiles;
    Work<C> work = tile(index - batch * tiles, params_.token_tiles);
    work.tokens.matrix = int(batch);
    work.weights.matrix = params_.weight_for_each_batch ? int(batch) : 0;
    return work;
  }

  /// Tiles go through the weights with one band of tokens at a time, so those that run together share them in the L2.
  [[nodiscard]] FALCHION_DEVICE Work<C> tile(uint32_t index, uint32_t token_tiles) const {
    uint32_t token_tile = 0;
    uint32_t row_tile = index;
    if (token_tiles > 1) {
      const uint32_t band_start = index / (params_.band_tiles * row_tiles()) * params_.band_tiles;
      const uint32_t band_tiles = lesser(token_tiles - band_start, params_.band_tiles);
      const uint32_t in_band = index - band_start * row_tiles();
      token_tile = band_start + in_band % band_tiles;
      row_tile = in_band / band_tiles;
    }
    if constexpr (C.can_multicast()) {
      uint32_t& left_tile = C.tile.tokens_left ? token_tile : row_tile;
      left_tile = left_tile * params_.multicast + rank();
    }
    return {.tokens = {0, int(token_tile) * C.tile.tokens()},
            .weights = {0, int(row_tile) * C.tile.weight_rows()},
            .end_token = C.tile.tokens_left ? params_.left.rows : params_.right.rows,
            .first_k_block = 0,
            .k_blocks = params_.k_blocks};
  }

  const GemmParams& params_;
};

}  // namespace falchion::detail::gemm
