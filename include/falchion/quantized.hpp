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
/// read may be FP16 or BF16. So may an integer format's that are written.
struct QuantizedTensor {
  TensorSpan data;   ///< (..., K), or (..., K/2) for 4-bit elements
  TensorSpan scale;  ///< as quantized_shapes() says; when swizzled, any contiguous shape of the right size
  Format format = Format::kNvfp4;
  /// FP32 multipliers: one, or one for each index of the first few axes. None means 1.
  std::optional<TensorSpan> global_scale = std::nullopt;
  bool swizzled = false;  ///< scales are in tiles of 128 by 4, padded for each matrix
  /// For an integer format, a kUint8 for each scale. None means 8 for INT4 and 128 for INT8.
  std::optional<TensorSpan> zero_point = std::nullopt;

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
/// read this one: `layout_version` tells them apart. An integer weight's also says what type its scales have, and
/// whether it has zero points and an order of columns.
struct PackedWeight {
  TensorSpan buffer;
  Dims shape;  ///< (..., N, K)
  Format format = Format::kNvfp4;
  /// Not part of the buffer: every call reads it from here, so this memory must last as long as the buffer does.
  std::optional<TensorSpan> global_scale = std::nullopt;
  int layout_version = 0;  ///< set by pack() and packed_weight()
};

struct PackOptions {
  /// For act-order in an integer weight: q's column i multiplies the tokens' column columns[i]. It is a permutation in
  /// int32 or int64, (K,) or one for each matrix, and goes into the buffer. The CPU checks it. On a GPU an index
  /// outside [0, K) gives products of NaN.
  std::optional<TensorSpan> columns = std::nullopt;
};

/// The size of the buffer that pack() fills. An integer format needs the second form. Neither reads any memory.
int64_t packed_bytes(const Dims& shape, Format format);
int64_t packed_bytes(const QuantizedTensor& q, const PackOptions& options = {});

/// Describes a weight that is yet to be packed, in packed_bytes() bytes at `buffer`. That may be null, to plan with.
PackedWeight packed_weight(void* buffer, const Dims& shape, Format format, Device device,
                           const std::optional<TensorSpan>& global_scale = std::nullopt);
/// What pack() would return for these arguments. Their tensors need no data.
PackedWeight packed_weight(void* buffer, const QuantizedTensor& q, const PackOptions& options = {});

/// The `columns` that `w` was packed with, if any: a view of its buffer, in int32, of shape (..., K).
std::optional<TensorSpan> column_order(const PackedWeight& w);

}  // namespace falchion
