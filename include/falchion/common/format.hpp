// Block-scaled formats, as data. A value is its element, times its block's scale, times the global scale if any.
#pragma once

#include "falchion/common/dtype.hpp"

namespace falchion {

enum class Format : uint8_t { kNvfp4, kMxfp4, kMxfp8 };

/// How an MX format picks a block's power of two from the block's largest magnitude.
enum class Rounding : uint8_t {
  kUp,     ///< the smallest scale under which nothing clips
  kFloor,  ///< the OCP rule: the largest values may clip
  kEven,   ///< as kFloor, after rounding that magnitude to the element's precision
};

struct FormatInfo {
  const char* name;
  DType element;
  DType scale;
  int block;  ///< elements under one scale, along the last axis
  bool has_global_scale;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int elements_per_byte() const {
    return element == DType::kFloat4E2M1FNx2 ? 2 : 1;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int block_bytes() const { return block / elements_per_byte(); }
};

FALCHION_HOST_DEVICE constexpr FormatInfo info_of(Format format) {
  switch (format) {
    case Format::kNvfp4: return {"nvfp4", DType::kFloat4E2M1FNx2, DType::kFloat8E4M3FN, 16, true};
    case Format::kMxfp4: return {"mxfp4", DType::kFloat4E2M1FNx2, DType::kFloat8E8M0FNU, 32, false};
    case Format::kMxfp8: return {"mxfp8", DType::kFloat8E4M3FN, DType::kFloat8E8M0FNU, 32, false};
  }
  return {};
}

namespace detail {

inline constexpr Format kFormats[] = {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8};

/// A format's row of the table, as types and constants.
template <Format F>
struct FormatTraits {
  using Element = TypeOf<info_of(F).element>;
  using Scale = TypeOf<info_of(F).scale>;
  static constexpr int kBlock = info_of(F).block;
  static constexpr int kBlockBytes = info_of(F).block_bytes();
  static constexpr int kPerByte = info_of(F).elements_per_byte();
  static constexpr bool kMx = kSame<Scale, Float8E8M0FNU>;
};

}  // namespace detail
}  // namespace falchion
