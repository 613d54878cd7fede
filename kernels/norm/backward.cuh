// The gradients of RMSNorm, in one pass over the rows. With r = 1 / rms(x) and g = d_out * weight:
//
//     d_x = r * (g - x * r^2 * mean(g * x)) + d_total          d_weight = the sum over rows of d_out * x * r
//
// r is worked out again, which costs less than reading it. Teams are persistent: a thread keeps its columns, and their
// part of d_weight in registers. A second kernel adds the parts in a fixed order, so the same call gives the same bits.
#pragma once

#include "common/params/quantize.hpp"
#include "norm/rms_norm.cuh"

namespace falchion::detail::norm {

template <Spread S>
using WeightAccumulators = float[S.chunks][S.length];

/// This thread's columns of its CTA's or cluster's partial row, which is padded to whole chunks.
template <Spread S>
FALCHION_DEVICE auto partials_cursor(const NormBackwardParams& params) {
  return Cursor<float, S.walk().with(RowAccess::kAligned)>(
      params.partials, Place::in(params.partials, Team<S>::group(), Team<S>::place(params.partials).column));
}

/// Adds up the sums of the CTA's teams, and writes them as its partial row.
template <Spread S>
FALCHION_DEVICE void store_partials(const NormBackwardParams& params, const WeightAccumulators<S>& sums) {
  using Values = Chunk<float, S.length>;
  if constexpr (S.rows == 1) {
    FALCHION_UNROLL
    for (int i = 0; i < S.chunks; ++i)
      partials_cursor<S>(params).store(i, Values::from([&](int e) { return sums[i][e]; }));
  } else {
    __shared__ Values by_team[S.rows][S.chunks * S.threads];
    FALCHION_UNROLL
    for (int i = 0; i < S.chunks; ++i) {
      by_team[threadIdx.x / S.threads][i * S.threads + threadIdx.x % S.threads] =
          Values::from([&](int e) { return sums[i][e]; });
    }
    __syncthreads();
    for (int column = int(threadIdx.x); column < params.partials.width; column += S.rows * S.threads) {
      float sum = 0;
      for (const auto& row : by_team) sum += reinterpret_cast<const float*>(row)[column];
      reinterpret_cast<float*>(params.partials.row(blockIdx.x))[column] = sum;
    }
  }
}

template <NormBackwardConfig C>
FALCHION_DEVICE void backward(const NormBackwardParams& params) {
  using T = TypeOf<C.types.x>;
  using Total = TypeOf<C.types.total>;
  using Weight = TypeOf<C.types.weight>;
  static constexpr Spread kSpread = C.spread;
  static constexpr Walk kWalk = kSpread.walk();
  constexpr int kLength = kWalk.length;
  using RowTeam = Team<kSpread, float2>;

  __shared__ typename RowTeam::Shared shared;
  RowTeam team(shared);
  const int64_t width = params.total.width;
  const Cursor<Weight, kWalk.with(C.types.weight_access)> weight(
      params.weight, Place::in(params.weight, 0, team.place(params.total).column));
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Chunk<Total, kLength> x[kWalk.chunks];
  Chunk<T, kLength> d_out[kWalk.chunks];
  Chunk<Weight, kLength> gain[kWalk.chunks];
  WeightAccumulators<kSpread> d_weight = {};
  if constexpr (C.types.has_weight && !kSpread.streaming) weight.load_all(gain);
  const auto g = [&](int i, int e) {
    return C.types.has_weight ? d_out[i][e] * (gain[i][e] + params.weight_offset) : d_out[i][e];
  };

  for (int64_t turn = team.group(); turn * kSpread.rows < params.total.count; turn += team.groups()) {
    const Place place = team.place(params.total, turn);
    const auto load = [&](int64_t column) {
      const auto xs = Cursor<Total, kWalk>(params.total, place).at(column).request();
      const auto d_outs = Cursor<T, kWalk>(params.d_out, place).at(column).request();
      if constexpr (C.types.has_weight && kSpread.streaming) weight.at(column).load_all(gain);
      if constexpr (!kSpread.streaming) {
        // A team has nothing in flight while it computes, unless the L2 fetches its next row meanwhile.
        const Place next = team.place(params.total, turn + team.groups());
        Cursor<Total, kWalk>(params.total, next).prefetch();
        Cursor<T, kWalk>(params.d_out, next).prefetch();
        if constexpr (C.has_d_total) Cursor<Total, kWalk>(params.d_total, next).prefetch();
      }
      xs.take_all(x);
      d_outs.take_all(d_out);
    };

    float2 sums{};  // of x^2 and of g * x
    team.sweep(width, [&](int64_t column) {
      load(column);
      FALCHION_UNROLL
      for (int i = 0; i < kWalk.chunks; ++i) {
        float dot = 0;
        FALCHION_UNROLL
        for (int e = 0; e < kLength; ++e) dot = fmaf(g(i, e), x[i][e], dot);
        sums = Sum()(sums, {sum_of_squares(x[i]), dot});
      }
    });
    sums = team.agree(sums, Sum());
    // A row that does not exist must add zeros to d_weight, even where eps is 0.
    const float r = place.row < params.total.count ? inverse_rms(sums.x, width, params.eps) : 0;
    const float along_x = sums.y / float(width) * r;
    pin(x);
    pin(d_out);
    if constexpr (C.types.has_weight) pin(gain);

    team.sweep(width, [&](int64_t column) {
      if constexpr (kSpread.streaming) load(column);
      const auto d_totals =
          Cursor<Total, kWalk>(params.d_total, place).at(column).template request<C.has_d_total ? kWalk.chunks : 0>();
      FALCHION_UNROLL
      for (int i = 0; i < kWalk.chunks; ++i) {
        Chunk<Total, kLength> d_total{};
        if constexpr (C.has_d_total) d_total = d_totals.take(i);
        const auto normed = [&](int e) { return x[i][e] * r; };
        const auto d_x = [&](int e) { return fmaf(r, fmaf(-normed(e), along_x, g(i, e)), d_total[e]); };
        Cursor<T, kWalk>(params.d_x, place).at(column).store(i, Chunk<T, kLength>::from(d_x));
        if constexpr (C.has_d_residual) {
          Cursor<Total, kWalk>(params.d_residual, place).at(column).store(i, Chunk<Total, kLength>::from(d_x));
        }
        if constexpr (C.has_d_weight && kSpread.streaming) {
          const auto partials = partials_cursor<kSpread>(params).at(column);
          const auto before = turn == team.group() ? Chunk<float, kLength>{} : partials.load(i);
          partials.store(i,
                         Chunk<float, kLength>::from([&](int e) { return fmaf(d_out[i][e], normed(e), before[e]); }));
        } else if constexpr (C.has_d_weight) {
          FALCHION_UNROLL
          for (int e = 0; e < kLength; ++e) d_weight[i][e] = fmaf(d_out[i][e], normed(e), d_weight[i][e]);
        }
      }
    });
  }
  if constexpr (C.has_d_weight && !kSpread.streaming) store_partials<kSpread>(params, d_weight);
}

/// A CTA sums kReduceColumns columns of the partial rows: each thread some of the rows, and then one thread those sums.
template <DType D>
FALCHION_DEVICE void reduce_partials(const NormBackwardParams& params) {
  constexpr int kSlices = kPlainThreads / (kReduceColumns / 4);
  __shared__ float4 by_slice[kSlices][kReduceColumns / 4];
  const int slice = int(threadIdx.x / (kReduceColumns / 4));
  const int quad = int(threadIdx.x % (kReduceColumns / 4));
  const int64_t first = int64_t{blockIdx.x} * kReduceColumns;
  const Rows& partials = params.partials;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  float4 sum{};
  if (first + 4 * quad < params.d_weight.width) {
#pragma unroll 8
    for (int row = slice; row < int(partials.count); row += kSlices) {
      const float4 part =
          reinterpret_cast<const float4*>(partials.data + row * partials.level[0].stride)[first / 4 + quad];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
  }
  by_slice[slice][quad] = sum;
  __syncthreads();

  const int64_t column = first + threadIdx.x;
  if (threadIdx.x >= kReduceColumns || column >= params.d_weight.width) return;
  float total = 0;
  FALCHION_UNROLL
  for (int i = 0; i < kSlices; ++i) total += reinterpret_cast<const float*>(by_slice[i])[threadIdx.x];
  *reinterpret_cast<TypeOf<D>*>(params.d_weight.data + column * params.d_weight.column_stride) = TypeOf<D>(total);
}

}  // namespace falchion::detail::norm
