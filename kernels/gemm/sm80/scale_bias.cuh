// The scales that cover all of K, and the bias. They are asked for ahead of a tile's copies, and wait in shared memory.
#pragma once

#include "chunk.cuh"
#include "gemm/sm80/fragments.cuh"

namespace falchion::detail::gemm::sm80 {

template <AmpereTile Tile>
struct ScaleBias {
  alignas(16) float scale[Tile.rows];
  float bias[Tile.rows];
  float token_scale[Tile.tokens];
};

/// Holds a thread's share of them as raw bits, so that nothing waits for memory before the copies have started.
template <AmpereConfig C>
class ScaleBiasLoader {
  using T = TypeOf<C.tokens>;
  static constexpr int kRows = ceil_div(C.tile.rows, C.tile.threads());
  static_assert(C.tile.tokens <= C.tile.threads());

 public:
  FALCHION_DEVICE ScaleBiasLoader(const AmpereParams& params, const Work& work) : params_(params) {
    FALCHION_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = lesser(work.first_row + row_of(i), params.weights.rows - 1);
      if constexpr (C.packed()) summaries_[i] = PackedRows(params, work).summary(row).row[row % 2];
      if constexpr (!C.block_scales()) {
        scales_[i] = bits(params.weights.scale, work.matrix, C.packed() ? row : row / params.scale_rows);
      }
      biases_[i] = bits(params.bias, work.matrix, row);
    }
    token_scale_ =
        bits(params.tokens.scale, work.batch, lesser(work.first_token + int(threadIdx.x), work.end_token - 1));
  }

  /// Whether one of this thread's rows needs a slower loop: for MX scales too far apart, or integers too large for
  /// FP16.
  [[nodiscard]] FALCHION_DEVICE bool has_extreme_row() const {
    bool extreme = false;
    FALCHION_UNROLL
    for (const RowSummary& row : summaries_) {
      if constexpr (C.mx()) extreme |= row.exponent_range > MxScaling<C.weights.format, T>::kMaxExponentRange;
      if constexpr (C.may_overflow()) extreme |= row.top > kHighestSafeTop;
    }
    return extreme;
  }

  /// The decoders leave a power of two in each row, which its scale corrects. The loop for `extreme` MX rows does not.
  FALCHION_DEVICE void publish(ScaleBias<C.tile>& to, bool extreme) const {
    FALCHION_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float scale = C.block_scales() ? 1 : value(params_.weights.scale, scales_[i], 1);
      if constexpr (C.integers()) {
        scale *= IntegerDecoder<C.weights.unit(), T>::correction(0);
      } else if constexpr (C.packed()) {
        if (!extreme) scale *= scaling_for<C.weights.format, T>(summaries_[i]).correction();
      }
      if constexpr (C.packed()) scale = SummaryPair{summaries_[i]}.unless_nan(0, scale);
      if (C.tile.threads() > C.tile.rows && threadIdx.x >= C.tile.rows) break;
      to.scale[row_of(i)] = scale;
      to.bias[row_of(i)] = value(params_.bias, biases_[i], -0.0F);  // which keeps even the sign of a zero
    }
    if (threadIdx.x < C.tile.tokens) to.token_scale[threadIdx.x] = value(params_.tokens.scale, token_scale_, 1);
  }

 private:
  FALCHION_DEVICE static int row_of(int i) { return int((threadIdx.x + i * C.tile.threads()) % C.tile.rows); }

  FALCHION_DEVICE static uint32_t bits(const PerRow& values, int matrix, int row) {
    if (!values.data) return 0;
    const uint8_t* const from = values.data + matrix * values.matrix_stride + row * values.stride;
    return values.dtype == DType::kFloat32 ? *reinterpret_cast<const uint32_t*>(from)
                                           : *reinterpret_cast<const uint16_t*>(from);
  }

  FALCHION_DEVICE static float value(const PerRow& values, uint32_t bits, float if_absent) {
    return !values.data                      ? if_absent
           : values.dtype == DType::kFloat32 ? float_of(bits)
           : values.dtype == DType::kFloat16 ? value_of<Float16>(bits)
                                             : value_of<BFloat16>(bits);
  }

  const AmpereParams& params_;
  RowSummary summaries_[kRows];
  uint32_t scales_[kRows];
  uint32_t biases_[kRows];
  uint32_t token_scale_;
};

}  // namespace falchion::detail::gemm::sm80
