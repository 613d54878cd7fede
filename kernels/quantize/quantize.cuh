// Between dense and block-scaled tensors. The kernels differ in which threads must agree on a scale.
#pragma once

#include "grid.cuh"
#include "quantize/encode.cuh"

namespace falchion::detail::quantize {

template <QuantizeConfig C>
using Dense = Cursor<TypeOf<C.dense>, C.walk>;

/// This thread's place in the strips of the `cta`th CTA. They run through the tensor row by row.
template <Walk W>
FALCHION_DEVICE Place place_in_strip(const Rows& dense, int64_t cta) {
  const auto strips = uint64_t(ceil_div(dense.width, W.columns()));
  const auto strip = uint64_t(cta * (kPlainThreads / W.lanes) + threadIdx.x / W.lanes);
  return Place::in(dense, int64_t(strip / strips),
                   int64_t(strip % strips * W.columns() + threadIdx.x % W.lanes * W.length));
}

/// For blocks that a strip holds whole, and for a tensor whose one scale is known.
template <QuantizeConfig C>
FALCHION_DEVICE void quantize(const QuantizeParams& params) {
  const Place place = place_in_strip<C.walk>(params.dense, blockIdx.x);
  const Dense<C> x(params.dense, place);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const auto request = x.request();
  const QuantizedCursor<C.format, C.walk> out(params.quantized, place);
  typename Dense<C>::Values values[C.walk.chunks];
  request.take_all(values);
  if constexpr (info_of(C.format).one_scale_per_tensor()) {
    out.store(values, BlockScale<C.format>::dividing_by(*reinterpret_cast<const float*>(params.tensor_scale())));
  } else {
    out.store(values, params.rounding);
  }
}

/// A CTA for each block of several rows, and a strip for each of those.
template <QuantizeConfig C>
FALCHION_DEVICE void quantize_squares(const QuantizeParams& params) {
  constexpr int kRows = info_of(C.format).block_rows;
  using Square = Team<Spread{.threads = kRows * C.walk.lanes, .rows = 1, .cluster = 1}>;
  __shared__ typename Square::Shared shared;
  Square square(shared);

  const QuantizedRows& q = params.quantized;
  const uint32_t band = blockIdx.x / uint32_t(q.blocks);
  const auto bands = uint32_t(ceil_div(q.matrix_rows, kRows));
  const int64_t row = int64_t{band % bands} * kRows + threadIdx.x / C.walk.lanes;
  const Place place = Place::in(
      params.dense, row < q.matrix_rows ? band / bands * q.matrix_rows + row : params.dense.count,
      int64_t{blockIdx.x % uint32_t(q.blocks)} * C.walk.columns() + threadIdx.x % C.walk.lanes * C.walk.length);
  const Dense<C> x(params.dense, place);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const auto request = x.request();
  const QuantizedCursor<C.format, C.walk> out(q, place);
  typename Dense<C>::Values values[C.walk.chunks];
  request.take_all(values);
  const auto chosen = choose_scale<C.format>(bits_of(square.agree(peak_of(values), Peak())), params.rounding, 1);
  if (threadIdx.x == 0) out.store_scale(0, chosen);
  pin(values);
  out.store(values, chosen);
}

/// A team for each row.
template <Format F, DType D, Spread S>
FALCHION_DEVICE void quantize_rows(const QuantizeParams& params) {
  __shared__ typename Team<S>::Shared shared;
  Team<S> team(shared);
  const Place place = team.place(params.dense);
  const Cursor<TypeOf<D>, S.walk()> x(params.dense, place);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  store_row<F, TypeOf<D>>(team, params.quantized, params.rounding, place,
                          [&](int64_t column, auto& values) { x.at(column).load_all(values); });
}

/// Gathers the tensor's largest magnitude in tensor_scale()'s own four bytes, which must start as zero. It goes
/// backwards, so that the L2 is left holding what quantize() reads first.
template <QuantizeConfig C>
FALCHION_DEVICE void find_peak(const QuantizeParams& params) {
  using Cta = Team<Spread{.threads = kPlainThreads, .rows = 1, .cluster = 1}>;
  __shared__ typename Cta::Shared shared;
  Cta cta(shared);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int64_t strips = params.dense.count * ceil_div(params.dense.width, C.walk.columns());
  float peak = 0;
  for (int64_t turn = ceil_div(strips * C.walk.lanes, kPlainThreads) - 1 - blockIdx.x; turn >= 0; turn -= gridDim.x) {
    typename Dense<C>::Values values[C.walk.chunks];
    Dense<C>(params.dense, place_in_strip<C.walk>(params.dense, turn)).load_all(values);
    peak = peak_of(values, peak);
  }
  peak = cta.agree(peak, Peak());
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(params.tensor_scale()), bits_of(peak));
}

/// Replaces what find_peak() left with the scale.
template <QuantizeConfig C>
FALCHION_DEVICE void peak_to_scale(const QuantizeParams& params) {
  for_each_item(1, [&](int64_t) {
    auto& bits = *reinterpret_cast<uint32_t*>(params.tensor_scale());
    bits = bits_of(tensor_scale<C.format>(bits));
  });
}

/// Writes convert(element, its block's scale, its row's global scale). Scales are read only if `Scaled`.
template <QuantizeConfig C, bool Scaled, class Convert>
FALCHION_DEVICE void to_dense(const QuantizeParams& params, Convert convert) {
  using Element = FormatTraits<C.format>::Element;
  const Place place = place_in_strip<C.walk>(params.dense, blockIdx.x);
  const Dense<C> out(params.dense, place);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const QuantizedCursor<C.format, C.walk> q(params.quantized, place);
  const auto request = q.codes.request();
  float scales[C.walk.chunks];
  FALCHION_UNROLL
  for (int i = 0; i < C.walk.chunks; ++i) {
    scales[i] = Scaled && q.codes.has(i) ? scale_value<C.format>(q.scale(i), params.quantized.scale.dtype) : 1;
  }
  FALCHION_UNROLL
  for (int i = 0; i < C.walk.chunks; ++i) {
    const auto codes = request.take(i);
    out.store(i, Dense<C>::Values::from([&](int e) {
                const int bit = e * Element::kWidth;
                return convert(value_of<Element>(codes.word[bit / 32] >> bit % 32), scales[i], q.global_scale());
              }));
  }
}

template <QuantizeConfig C>
FALCHION_DEVICE void dequantize(const QuantizeParams& params) {
  to_dense<C, true>(params, [](float element, float scale, float global_scale) {
    return Dequantizer<typename FormatTraits<C.format>::Element>(scale, global_scale, C.dense)(element);
  });
}

// The GEMM's prepasses, with the block scales and without. They do not saturate: a product must see the overflow.

template <QuantizeConfig C>
FALCHION_DEVICE void widen_scaled(const QuantizeParams& params) {
  to_dense<C, true>(params, [](float element, float scale, float /*global_scale*/) { return element * scale; });
}

template <QuantizeConfig C>
FALCHION_DEVICE void widen(const QuantizeParams& params) {
  to_dense<C, false>(params, [](float element, float /*scale*/, float /*global_scale*/) { return element; });
}

}  // namespace falchion::detail::quantize
