// Views of block-scaled tensors, in the ecosystem's layout and in the kernels' own.
#pragma once

#include <optional>
#include <string_view>

#include "falchion/common/format.hpp"
#include "falchion/tensor.hpp"

namespace falchion {

/// The format of a name such as "nvfp4".
Format parse_format(std::string_view name);

/// Codes and scales as checkpoints store them. Those of one byte may be given as kUint8, and FP32 scales that are only
/// read may be FP16 or BF16.
struct QuantizedTensor {
  TensorSpan data;   ///< (..., K), or (..., K/2) for 4-bit elements
  TensorSpan scale;  ///< as quantized_shapes() says; when swizzled, any contiguous shape of the right size
  Format format = Format::kNvfp4;
  /// FP32 multipliers: one, or one for each index of the first few axes. None means 1.
  std::optional<TensorSpan> global_scale = std::nullopt;
  bool swizzled = false;  ///< scales are in tiles of 128 by 4, padded for each matrix

  /// The logical shape, (..., K).
  [[nodiscard]] Dims shape() const;
};

/// The shapes of the tensors that hold a quantized tensor.
struct QuantizedShapes {
  Dims data;
  Dims scale;
};

QuantizedShapes quantized_shapes(const Dims& shape, Format format, bool swizzled = false);

/// A weight in the layout that linear() reads fastest, as pack() returns it. Later releases may add layouts, and still
/// read this one: `layout_version` tells them apart.
struct PackedWeight {
  TensorSpan buffer;
  Dims shape;  ///< (..., N, K)
  Format format = Format::kNvfp4;
  /// Not part of the buffer: every call reads it from here, so this memory must last as long as the buffer does.
  std::optional<TensorSpan> global_scale = std::nullopt;
  int layout_version = 0;  ///< set by pack() and packed_weight()
};

/// The size of the buffer that pack() fills.
int64_t packed_bytes(const Dims& shape, Format format);

/// Describes a weight that is yet to be packed, in packed_bytes() bytes at `buffer`. That may be null, to plan with.
PackedWeight packed_weight(void* buffer, const Dims& shape, Format format, Device device,
                           const std::optional<TensorSpan>& global_scale = std::nullopt);

}  // namespace falchion
