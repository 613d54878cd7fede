// The scales that cover all of K, and the bias: values of a row of either operand, which apply to the accumulators.
#pragma once

#include "gemm/sm90/multiply.cuh"

namespace falchion::detail::gemm {

/// Values are asked for before the main loop and kept as raw bits, so nothing waits for them. A thread holds those of
/// its two left rows, and a warp those of the right rows between its lanes.
template <GemmConfig C>
class ScaleBias {
  static constexpr int kPerLane = ceil_div(C.tile.width, 32);
  static constexpr bool kMayScaleLeft = !C.packed() || info_of(C.left.format).has_global_scale;
  // The widest promoting loops have few registers to spare, or none.
  static constexpr bool kEarlyBias = C.accumulators() <= 144;
  static constexpr bool kEarlyScales = kEarlyBias || (C.tile.tokens_left && C.right.scales == StageScales::kNone);

 public:
  FALCHION_DEVICE ScaleBias(const GemmParams& params, const Work<C>& work, ConsumerThread<C> thread)
      : params_(params), work_(work), thread_(thread) {
    if constexpr (kEarlyScales) load_scales();
    if constexpr (kEarlyBias) load_bias();
  }

  FALCHION_DEVICE void apply(Correction correction, Accumulators<C>& accumulators) {
    thread_ = thread_.anew();
    if constexpr (!kEarlyScales) load_scales();
    if constexpr (!kEarlyBias) load_bias();
    if (params_.right.scale.data) [[unlikely]] {
      for_each_sum(params_.right.scale, right_scales_, accumulators, [](float& sum, float scale) { sum *= scale; });
    }
    if (C.packed() || has_left_scale() || (!C.tile.tokens_left && has_bias())) {
      const float2 scales = has_left_scale() ? of_left_rows(params_.left.scale, left_scales_) : float2{1, 1};
      const float2 biases = !C.tile.tokens_left && has_bias() ? of_left_rows(params_.bias, biases_) : float2{0, 0};
      FALCHION_UNROLL
      for (int i = 0; i < C.tile.width / 2; ++i) {
        accumulators[i] = i / 2 % 2 == 0 ? fmaf(accumulators[i], scales.x * correction.row[0], biases.x)
                                         : fmaf(accumulators[i], scales.y * correction.row[1], biases.y);
      }
    }
    if constexpr (C.tile.tokens_left) {
      if (has_bias()) for_each_sum(params_.bias, biases_, accumulators, [](float& sum, float bias) { sum += bias; });
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE bool has_bias() const { return params_.bias.data; }
  [[nodiscard]] FALCHION_DEVICE bool has_left_scale() const { return kMayScaleLeft && params_.left.scale.data; }

  FALCHION_DEVICE void load_scales() {
    if constexpr (kMayScaleLeft) load<true>(params_.left.scale, left_scales_);
    load<false>(params_.right.scale, right_scales_);
  }

  /// Under split-K, only the CTA with the first k-block adds the bias.
  FALCHION_DEVICE void load_bias() {
    if (C.store == GemmStore::kReduce && work_.first_k_block > 0) return ptx::clear(biases_);
    load<!C.tile.tokens_left>(params_.bias, biases_);
  }

  template <bool Left, int N>
  FALCHION_DEVICE void load(const PerRow& values, uint32_t (&bits)[N]) const {
    // Left unset, they would count as the last tile's, and hold their registers through the main loop.
    if (!values.data) return ptx::clear(bits);
    const Origin at = Left ? work_.left() : work_.right();
    const int last = (Left ? params_.left.rows : params_.right.rows) - 1;
    const uint8_t* const matrix = values.data + at.matrix * values.matrix_stride;
    FALCHION_UNROLL
    for (int i = 0; i < N; ++i) {
      const int row = Left ? thread_.warpgroup * kGroupRows + thread_.left_row(i) : 32 * i + thread_.lane % 32;
      const uint8_t* const from = matrix + lesser(at.row + row, last) * values.stride;
      bits[i] = values.dtype == DType::kFloat32 ? *reinterpret_cast<const uint32_t*>(from)
                                                : *reinterpret_cast<const uint16_t*>(from);
    }
  }

  FALCHION_DEVICE static float value(const PerRow& values, uint32_t bits) {
    if (values.dtype == DType::kFloat16) return ptx::widen<Float16>(bits).x;
    return float_of(values.dtype == DType::kBFloat16 ? bits << 16 : bits);
  }

  FALCHION_DEVICE static float2 of_left_rows(const PerRow& values, const uint32_t* bits) {
    return {value(values, bits[0]), value(values, bits[1])};
  }

  /// Calls visit(sum, the value of its right row).
  template <class Visit>
  FALCHION_DEVICE void for_each_sum(const PerRow& values, const uint32_t (&bits)[kPerLane],
                                    Accumulators<C>& accumulators, Visit visit) const {
    float held[kPerLane];
    FALCHION_UNROLL
    for (int i = 0; i < kPerLane; ++i) held[i] = value(values, bits[i]);
    FALCHION_UNROLL
    for (int i = 0; i < C.tile.width / 4; ++i) {
      const int j = i / 2;
      const int row = j % 4 * 8 + thread_.lane % 4 * 2 + i % 2;
      const float mine = __shfl_sync(ptx::kWholeWarp, held[j / 4], row);
      visit(accumulators[4 * j + i % 2], mine);
      visit(accumulators[4 * j + 2 + i % 2], mine);
    }
  }

  const GemmParams& params_;
  const Work<C>& work_;
  ConsumerThread<C> thread_;
  uint32_t left_scales_[2];
  uint32_t right_scales_[kPerLane];
  uint32_t biases_[C.tile.tokens_left ? kPerLane : 2];
};

}  // namespace falchion::detail::gemm
