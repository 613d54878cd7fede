// What the host tells the kernels that change a tensor's representation.
#pragma once

#include "falchion/common/rows.hpp"

namespace falchion::detail {

/// The same values on both sides of quantize or dequantize.
struct QuantizeParams {
  Rows dense;
  QuantizedRows quantized;
  Rounding rounding;
};

struct QuantizeConfig {
  Format format;
  DType dense;
  bool aligned;  ///< every block, dense and quantized, is contiguous and can be moved by vector accesses

  bool operator==(const QuantizeConfig&) const = default;
};

struct CopyParams {
  Rows from;
  Rows to;
};

/// The CTA size of all these kernels.
inline constexpr int kPlainThreads = 256;

}  // namespace falchion::detail
