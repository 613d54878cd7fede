// What the host tells the kernels that change a tensor's representation.
#pragma once

#include "common/params/walk.hpp"

namespace falchion::detail {

/// The same values on both sides of quantize or dequantize.
struct QuantizeParams {
  Rows dense;
  QuantizedRows quantized;
  Rounding rounding;

  /// Where tensor_scale() goes.
  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* tensor_scale() const {
    return quantized.global_scale.data ? quantized.global_scale.data : quantized.scale.data;
  }
};

/// Rows are cut into strips, and `walk.lanes` neighbouring threads take each.
struct QuantizeConfig {
  Format format;
  DType dense;
  Walk walk;

  bool operator==(const QuantizeConfig&) const = default;
};

/// A thread takes so many neighbouring values of an integer tensor at a time.
inline constexpr int kIntegerRun = 8;

/// The threads that quantize one block of an integer format.
FALCHION_HOST_DEVICE constexpr int integer_block_lanes(Format format) {
  return info_of(format).one_scale_per_row() ? 32 : info_of(format).block / kIntegerRun;
}

struct CopyParams {
  Rows from;
  Rows to;
};

/// The CTA size of kernels whose work is a flat list.
inline constexpr int kPlainThreads = 256;

}  // namespace falchion::detail
