// Block-scaled formats, as data. A value is its element, times its block's scale, times the global scale if any.
// In an integer format the element is an unsigned code less its block's zero point.
#pragma once

#include "falchion/common/dtype.hpp"

namespace falchion {

/// Each names a row of info_of(). New ones go last.
enum class Format : uint8_t {
  kNvfp4,
  kMxfp4,
  kMxfp8,
  kMxfp8E5M2,
  kFp8Block1x128,
  kFp8Block128x128,
  kFp8Row,
  kFp8Tensor,
  kInt4Block1x32,
  kInt4Block1x64,
  kInt4Block1x128,
  kInt4Row,
  kInt8Block1x128,
  kInt8Row,
};

/// How an MX format picks a block's power of two from the block's largest magnitude.
enum class Rounding : uint8_t {
  kUp,     ///< the smallest scale under which nothing clips
  kFloor,  ///< the OCP rule: the largest values may clip
  kEven,   ///< as kFloor, after rounding that magnitude to the element's precision
};

struct FormatInfo {
  /// The side of a block that is as long as the tensor's.
  static constexpr int kWhole = 0;

  const char* name;
  DType element;
  DType scale;  ///< where it is FP32, a tensor's own may be FP16 or BF16
  int block;    ///< elements under one scale, along the last axis. A row's last block may have fewer
  bool has_global_scale;
  int block_rows = 1;  ///< rows under one scale

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int elements_per_byte() const {
    return element == DType::kFloat4E2M1FNx2 || element == DType::kUint4x2 ? 2 : 1;
  }
  /// Such a format is for weights, and a tensor of it may have zero points.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool is_integer() const {
    return element == DType::kUint4x2 || element == DType::kUint8;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int largest_code() const { return elements_per_byte() == 2 ? 15 : 255; }
  /// Of an integer tensor that has no zero points.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int symmetric_zero_point() const { return (largest_code() + 1) / 2; }
  /// Its scales are powers of two, which a Rounding picks.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool is_mx() const { return scale == DType::kFloat8E8M0FNU; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool one_scale_per_tensor() const { return block_rows == kWhole; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool one_scale_per_row() const {
    return block == kWhole && block_rows == 1;
  }
};

/// The one table of formats. Other code asks it for a property, and derives its lists of formats from it.
FALCHION_HOST_DEVICE constexpr FormatInfo info_of(Format format) {
  constexpr DType kE2M1 = DType::kFloat4E2M1FNx2;
  constexpr DType kE4M3 = DType::kFloat8E4M3FN;
  constexpr DType kE8M0 = DType::kFloat8E8M0FNU;
  constexpr int kWhole = FormatInfo::kWhole;
  switch (format) {
    case Format::kNvfp4: return {"nvfp4", kE2M1, kE4M3, 16, true};
    case Format::kMxfp4: return {"mxfp4", kE2M1, kE8M0, 32, false};
    case Format::kMxfp8: return {"mxfp8", kE4M3, kE8M0, 32, false};
    case Format::kMxfp8E5M2: return {"mxfp8_e5m2", DType::kFloat8E5M2, kE8M0, 32, false};
    case Format::kFp8Block1x128: return {"fp8_1x128", kE4M3, DType::kFloat32, 128, false};
    case Format::kFp8Block128x128: return {"fp8_128x128", kE4M3, DType::kFloat32, 128, false, 128};
    case Format::kFp8Row: return {"fp8_row", kE4M3, DType::kFloat32, kWhole, false};
    case Format::kFp8Tensor: return {"fp8_tensor", kE4M3, DType::kFloat32, kWhole, false, kWhole};
    case Format::kInt4Block1x32: return {"int4_1x32", DType::kUint4x2, DType::kFloat32, 32, false};
    case Format::kInt4Block1x64: return {"int4_1x64", DType::kUint4x2, DType::kFloat32, 64, false};
    case Format::kInt4Block1x128: return {"int4_1x128", DType::kUint4x2, DType::kFloat32, 128, false};
    case Format::kInt4Row: return {"int4_row", DType::kUint4x2, DType::kFloat32, kWhole, false};
    case Format::kInt8Block1x128: return {"int8_1x128", DType::kUint8, DType::kFloat32, 128, false};
    case Format::kInt8Row: return {"int8_row", DType::kUint8, DType::kFloat32, kWhole, false};
  }
  return {};
}

namespace detail {

/// How many blocks of a FormatInfo's `block` or `block_rows` cover an axis.
FALCHION_HOST_DEVICE constexpr int64_t blocks_along(int64_t size, int block) {
  return block == FormatInfo::kWhole ? 1 : ceil_div(size, block);
}

/// A format's row of the table, as types and constants.
template <Format F>
struct FormatTraits {
  using Element = TypeOf<info_of(F).element>;
  using Scale = TypeOf<info_of(F).scale>;
  static constexpr int kBlock = info_of(F).block;
  static constexpr int kPerByte = info_of(F).elements_per_byte();
  static constexpr bool kMx = info_of(F).is_mx();
  static constexpr bool kInteger = info_of(F).is_integer();
};

}  // namespace detail
}  // namespace falchion
