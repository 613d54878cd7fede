// Which work a CTA does, and which part of it a warp.
#pragma once

#include "common/params/ampere.hpp"
#include "gemm/sm90/groups.cuh"

namespace falchion::detail::gemm::sm80 {

/// One tile of the result, over some of K.
struct Work {
  int batch;
  int matrix;  ///< of the weights: the batch or the group
  int first_token;
  int end_token;  ///< of the matrix or the group
  int first_row;
  int begin;  ///< along K, in stages
  int end;
};

/// A thread's place in the tile. Accumulator [strip][octet][2h + c] belongs to row(strip) + h and to token(octet) + c.
template <AmpereTile Tile>
struct Place {
  uint32_t thread = threadIdx.x;
  int lane = int(thread % 32);
  int first_row = int(thread / 32 % Tile.row_warps()) * Tile.warp_rows;
  int first_token = int(thread / 32 / Tile.row_warps() % Tile.token_warps()) * 8;
  int step = Tile.steps == 1 ? 0 : int(thread / 32 / Tile.row_warps() / Tile.token_warps());

  /// Warps take octets in turn, so that their first ones are the tile's first tokens.
  static constexpr int kOctetStride = 8 * Tile.token_warps();

  /// The packed layout gives a thread two neighbouring rows, where mma's own are eight apart. Other weights follow it.
  [[nodiscard]] FALCHION_DEVICE int row(int strip) const { return first_row + 16 * strip + lane / 4 * 2; }
  [[nodiscard]] FALCHION_DEVICE int token(int octet) const { return first_token + kOctetStride * octet + lane % 4 * 2; }
};

/// CTAs are persistent, and take whole tiles in turn. The stages of the remaining tiles form one list, of which each
/// CTA takes a share: that is stream-K, or split-K where no share crosses a tile's end. A CTA starts at its share's
/// end, whose partial sums a later CTA waits for.
template <AmpereConfig C>
class Schedule {
 public:
  FALCHION_DEVICE explicit Schedule(const AmpereParams& params)
      : params_(params),
        listed_(lesser(share_begin() + params.stream.share,
                       (params.tiles - params.stream.whole_tiles) * params.list_pitch)) {}

  /// By whole warps. Returns false when there is no more.
  FALCHION_DEVICE bool next(Work& work) {
    uint32_t tile = turn_;
    turn_ += gridDim.x;
    work = {.end_token = params_.tokens.rows, .end = params_.depth};
    if (tile >= params_.stream.whole_tiles) {
      if (listed_ <= share_begin()) return false;
      const uint32_t streamed = (listed_ - 1) / params_.list_pitch;
      const uint32_t tile_begin = streamed * params_.list_pitch;
      work.end = lesser(int(listed_ - tile_begin), params_.depth);
      listed_ = greater(tile_begin, share_begin());
      work.begin = int(listed_ - tile_begin);
      tile = params_.stream.whole_tiles + streamed;
    }

    uint32_t token_tiles = params_.token_tiles;
    if constexpr (C.grouped) {
      const Group group = finder_.find(params_.groups, int(tile / params_.row_tiles));
      if (group.index < 0) return false;
      tile -= group.first_tile * params_.row_tiles;
      token_tiles = ceil_div(uint32_t(group.end_token - group.first_token), C.tile.tokens);
      work.matrix = group.index;
      work.first_token = group.first_token;
      work.end_token = group.end_token;
    } else if (const uint32_t in_batch = token_tiles * params_.row_tiles; tile >= in_batch) {
      work.batch = work.matrix = int(tile / in_batch);
      tile %= in_batch;
    }

    // One band of tokens at a time goes through the weights, so the tiles that run together share both in the L2.
    if (token_tiles > 1) {
      const uint32_t above = tile / (params_.band_tiles * params_.row_tiles) * params_.band_tiles;
      const uint32_t height = lesser(token_tiles - above, params_.band_tiles);
      tile -= above * params_.row_tiles;
      work.first_token += int(above + tile % height) * C.tile.tokens;
      tile /= height;
    }
    work.first_row = int(tile) * C.tile.rows;
    return true;
  }

 private:
  [[nodiscard]] FALCHION_DEVICE uint32_t share_begin() const { return blockIdx.x * params_.stream.share; }

  const AmpereParams& params_;
  uint32_t turn_ = blockIdx.x;
  uint32_t listed_;  // the end of what is left of this CTA's share
  GroupFinder<C.tile.tokens> finder_;
};

}  // namespace falchion::detail::gemm::sm80
