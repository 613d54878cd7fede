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

struct CopyParams {
  Rows from;
  Rows to;
};

/// The CTA size of kernels whose work is a flat list.
inline constexpr int kPlainThreads = 256;

}  // namespace falchion::detail
