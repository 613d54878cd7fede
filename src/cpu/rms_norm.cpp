#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/operators.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quantize_row.hpp"

namespace falchion::detail::cpu {
namespace {

/// Independent lanes vectorise without reordering any sum. FP64 keeps rows of any length accurate.
template <class T>
double mean_of_products(const std::vector<T>& a, const std::vector<float>& b) {
  constexpr size_t kLanes = 16;
  double lanes[kLanes] = {};
  size_t first = 0;
  for (; first + kLanes <= a.size(); first += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) lanes[i] += double{a[first + i]} * b[first + i];
  }
  double total = 0;
  for (size_t i = first; i < a.size(); ++i) total += double{a[i]} * b[i];
  for (const double lane : lanes) total += lane;
  return total / double(a.size());
}

double inverse_rms(const std::vector<float>& values, float eps) {
  return 1 / std::sqrt(mean_of_products(values, values) + eps);
}

std::vector<float> gain_of(const Rows& weight, float offset, int64_t width) {
  std::vector<float> gain(width, 1.0F);
  if (weight.data) {
    load_row(weight, 0, gain.data());
    for (float& value : gain) value += offset;
  }
  return gain;
}

void round_to(DType dtype, std::vector<float>& values) {
  with_dtype(dtype, [&]<DType D>() {
    if constexpr (is_floating(D)) {
      for (float& value : values) value = float(TypeOf<D>(value));
    }
  });
}

/// Calls emit(row, values) with each normalised row, not yet rounded.
template <class Emit>
void normalise(const NormParams& params, const Emit& emit) {
  const int64_t width = params.x.width;
  const std::vector<float> gain = gain_of(params.weight, params.weight_offset, width);
  parallel_for(params.x.count, width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(width);
    for (int64_t row = begin; row < end; ++row) {
      load_row(params.x, row, values.data());
      if (params.adds) {
        for_each_float(params.residual, row, [&](int64_t i, const auto& element) { values[i] += float(element); });
        store_row(params.total, row, values.data());
        load_row(params.total, row, values.data());
      }
      const double scale = inverse_rms(values, params.eps);
      for (int64_t i = 0; i < width; ++i) values[i] = float(values[i] * scale) * gain[i];
      emit(row, values);
    }
  });
}

/// Writes the input's gradients for some rows, and adds their part of the weight's to `d_weight`.
void backward_rows(const NormBackwardParams& params, const std::vector<float>& gain, int64_t begin, int64_t end,
                   double* d_weight) {
  const int64_t width = params.total.width;
  std::vector<float> x(width);
  std::vector<float> d_out(width);
  std::vector<float> d_x(width);
  std::vector<double> g(width);
  for (int64_t row = begin; row < end; ++row) {
    load_row(params.total, row, x.data());
    load_row(params.d_out, row, d_out.data());
    std::ranges::fill(d_x, 0);
    if (params.d_total.data) load_row(params.d_total, row, d_x.data());
    for (int64_t i = 0; i < width; ++i) g[i] = double{d_out[i]} * gain[i];
    const double r = inverse_rms(x, params.eps);
    const double along_x = mean_of_products(g, x) * r * r;
    for (int64_t i = 0; i < width; ++i) {
      d_x[i] = float(r * (g[i] - x[i] * along_x) + d_x[i]);
      d_weight[i] += d_out[i] * (x[i] * r);
    }
    store_row(params.d_x, row, d_x.data());
    if (params.d_residual.data) store_row(params.d_residual, row, d_x.data());
  }
}

}  // namespace

void rms_norm(const NormParams& params) {
  if (!params.quantizes) {
    return normalise(params, [&](int64_t row, const auto& values) { store_row(params.out, row, values.data()); });
  }
  const QuantizedRows& q = params.quantized;
  std::fill_n(q.scale.data, q.bytes_to_clear(), 0);
  normalise(params, [&](int64_t row, std::vector<float>& values) {
    round_to(params.x.dtype, values);
    with_format(q.format, [&]<Format F>() {
      if constexpr (info_of(F).block_rows == 1) quantize_row<F>(q, row, values, params.rounding);
    });
  });
}

/// The shape alone cuts the rows into bands, so the weight's gradient does not depend on the number of threads.
void rms_norm_backward(const NormBackwardParams& params) {
  constexpr int64_t kMostBands = 64;
  const int64_t width = params.total.width;
  if (width == 0) return;
  const int64_t band_rows = greater(ceil_div(params.total.count, kMostBands), 8);
  const int64_t bands = ceil_div(params.total.count, band_rows);
  const std::vector<float> gain = gain_of(params.weight, params.weight_offset, width);
  std::vector<double> partials(bands * width);
  parallel_for(bands, band_rows * width, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      backward_rows(params, gain, band * band_rows, lesser((band + 1) * band_rows, params.total.count),
                    &partials[band * width]);
    }
  });
  if (!params.d_weight.data) return;
  for_each_float(params.d_weight, 0, [&]<class T>(int64_t column, T& element) {
    double sum = 0;
    for (int64_t band = 0; band < bands; ++band) sum += partials[band * width + column];
    element = T(float(sum));
  });
}

}  // namespace falchion::detail::cpu
