// Regroups a warpgroup's accumulators into cells, so that the stores need not know which operand was on the left.
#pragma once

#include "gemm/sm90/reader.cuh"
#include "gemm/sm90/schedule.cuh"

namespace falchion::detail::gemm {

struct Position {
  int token;
  int column;  ///< before a gated activation halves it

  FALCHION_DEVICE Position operator+(Position other) const { return {token + other.token, column + other.column}; }
};

/// A cell is one token's sums in an even column and the next. A thread has two in each octet: eight rows on the right.
template <GemmConfig C>
struct Cells {
  static constexpr int kOctets = C.tile.width / 8;

  float2 cell[2];

  FALCHION_DEVICE static float4 octet(const Accumulators<C>& accumulators, int j) {
    return {accumulators[4 * j], accumulators[4 * j + 1], accumulators[4 * j + 2], accumulators[4 * j + 3]};
  }

  /// By a whole warp.
  FALCHION_DEVICE static Cells of(float4 octet) {
    if constexpr (C.tile.tokens_left) return {{{octet.x, octet.y}, {octet.z, octet.w}}};
    if constexpr (C.packed()) return {{{octet.x, octet.z}, {octet.y, octet.w}}};
    // Neighbouring columns are in neighbouring quads, which trade one token for the other.
    const auto trade = [odd = (threadIdx.x & 4) != 0](float even_token, float odd_token) {
      const float got = __shfl_xor_sync(ptx::kWholeWarp, odd ? even_token : odd_token, 4);
      return odd ? float2{got, odd_token} : float2{even_token, got};
    };
    return {{trade(octet.x, octet.y), trade(octet.z, octet.w)}};
  }

  // A cell lies at corner() + along(8 j) + within().

  FALCHION_DEVICE static Position corner(const Work<C>& work, ConsumerThread<C> thread) {
    const int rows = thread.warpgroup * kGroupRows;
    return Position{work.tokens.row, work.weights.row} + (C.tile.tokens_left ? Position{rows, 0} : Position{0, rows});
  }

  FALCHION_DEVICE static Position along(int right_rows) {
    return C.tile.tokens_left ? Position{0, right_rows} : Position{right_rows, 0};
  }

  FALCHION_DEVICE static Position within(ConsumerThread<C> thread, int i) {
    const int left = thread.left_row(0);
    const int right = thread.lane % 4 * 2;
    if constexpr (C.tile.tokens_left) return Position{left, right} + to_cell(i);
    return (C.packed() ? Position{right, left} : Position{right + left % 2, left & ~1}) + to_cell(i);
  }

  /// From an octet's first cell.
  FALCHION_DEVICE static Position to_cell(int i) {
    return C.tile.tokens_left ? Position{8 * i, 0} : C.packed() ? Position{i, 0} : Position{0, 8 * i};
  }
};

template <GemmConfig C>
FALCHION_DEVICE int columns_of(const GemmParams& params) {
  return C.tile.tokens_left ? params.right.rows : params.left.rows;
}

}  // namespace falchion::detail::gemm
