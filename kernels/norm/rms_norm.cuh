// RMSNorm, with a residual added before it and quantizing after it if asked. A row is read once, and waits in a team's
// registers for its sum of squares. Only a row that is too long even for a cluster is read twice.
//
// Which thread holds which element depends on the width and type alone. So a row has the same bits in any batch, at any
// stride or alignment, and whatever is fused with it.
#pragma once

#include "common/params/norm.hpp"
#include "quantize/encode.cuh"
#include "staged_row.cuh"

namespace falchion::detail::norm {

template <class Values>
FALCHION_DEVICE float sum_of_squares(const Values& values) {
  float sum = 0;
  FALCHION_UNROLL
  for (int e = 0; e < Values::kWords * Values::kPerWord; ++e) sum = fmaf(values[e], values[e], sum);
  return sum;
}

FALCHION_DEVICE float inverse_rms(float squares, int64_t width, float eps) {
  return rsqrtf(squares / float(width) + eps);
}

template <NormConfig C>
FALCHION_DEVICE void rms_norm(const NormParams& params) {
  using T = TypeOf<C.types.x>;
  using Total = TypeOf<C.types.total>;
  using Weight = TypeOf<C.types.weight>;
  static constexpr Spread kSpread = C.spread;
  static constexpr Walk kWalk = kSpread.walk();
  using Staged = StagedRow<T, kSpread>;
  constexpr bool kStaged = is_staged(kSpread) && !C.adds && !C.quantizes;
  // Weights are asked for a few chunks before their turn, the first of them with the row. More would cost registers.
  constexpr bool kRoomy = kWalk.chunks <= 4 && kWalk.access == RowAccess::kAligned;
  constexpr int kAhead = C.types.has_weight ? lesser(kWalk.chunks, kRoomy ? 4 : 2) : 0;

  __shared__ typename Team<kSpread>::Shared shared;
  Team<kSpread> team(shared);
  const Place place = team.place(params.x);
  const Cursor<T, kWalk> x(params.x, place);
  const Cursor<Total, kWalk> residual(params.residual, place);
  const Cursor<Total, kWalk> total(C.adds ? params.total : params.x, place);
  const Cursor<Weight, kWalk.with(C.types.weight_access)> weight(params.weight, place.in_vector());
  const Cursor<T, kWalk> out(params.out, place);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Chunk<Total, kWalk.length> held[kWalk.chunks];
  auto weights = weight.template request<0>();
  float squares = 0;
  team.sweep(params.x.width, [&](int64_t column) {
    const auto xs = x.at(column).template request<kStaged ? 0 : kWalk.chunks>();
    const auto residuals = residual.at(column).template request<C.adds ? kWalk.chunks : 0>();
    if constexpr (!kSpread.streaming) weights = weight.template request<kAhead>();
    if constexpr (kStaged) {
      Staged(params.x, place.row + Staged::kRowsAhead).prefetch();
      Staged(params.x, place.row).load_all(held);
    }
    FALCHION_UNROLL
    for (int i = 0; i < kWalk.chunks; ++i) {
      if constexpr (C.adds) {
        const auto a = xs.take(i);
        const auto b = residuals.take(i);
        held[i] = Chunk<Total, kWalk.length>::from([&](int e) { return a[e] + b[e]; });
        total.at(column).store(i, held[i]);
      } else if constexpr (!kStaged) {
        held[i] = xs.take(i);
      }
      squares += sum_of_squares(held[i]);
    }
  });
  const float scale = inverse_rms(team.agree(squares, Sum()), params.x.width, params.eps);
  pin(held);

  const auto normalise = [&]([[maybe_unused]] int64_t column, auto emit) {
    if constexpr (kSpread.streaming) {
      weights = weight.at(column).template request<kAhead>();
      total.at(column).load_all(held);
    }
    FALCHION_UNROLL
    for (int i = 0; i < kWalk.chunks; ++i) {
      Chunk<Weight, kWalk.length> gain{};
      if constexpr (C.types.has_weight) {
        if (i + kAhead < kWalk.chunks) weights.ask(i + kAhead);
        gain = weights.take(i);
      }
      emit(i, Chunk<T, kWalk.length>::from([&](int e) {
             return C.types.has_weight ? held[i][e] * scale * (gain[e] + params.weight_offset) : held[i][e] * scale;
           }));
    }
  };
  if constexpr (C.quantizes) {
    quantize::store_row<C.format, T>(team, params.quantized, params.rounding, place, [&](int64_t column, auto& values) {
      normalise(column, [&](int i, const auto& chunk) { values[i] = chunk; });
    });
  } else if constexpr (kStaged) {
    const Staged staged(params.out, place.row);
    __syncwarp();  // a team of one warp agrees with no barrier
    normalise(0, [&](int i, const auto& chunk) { staged.put(i, chunk); });
    staged.store_all();
  } else {
    team.sweep(params.x.width, [&](int64_t column) {
      normalise(column, [&](int i, const auto& chunk) { out.at(column).store(i, chunk); });
    });
  }
}

}  // namespace falchion::detail::norm
