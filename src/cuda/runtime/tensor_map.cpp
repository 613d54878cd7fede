#include "cuda/runtime/tensor_map.hpp"

#include "core/strides.hpp"
#include "cuda/runtime/driver.hpp"

namespace falchion::detail::cuda {

bool is_tma_matrix(const Rows& rows) {
  const int64_t row_bytes = rows.width * bytes_of(rows.dtype);
  const int64_t stride = rows.level[0].stride;
  return rows.levels == 1 && has_aligned_rows(rows, 16) && stride >= row_bytes && stride < int64_t{1} << 40;
}

TensorMap swizzled_tile_map(const Rows& rows, int box_rows) {
  constexpr int kUint16 = 1;
  constexpr int kNoInterleave = 0;
  constexpr int kSwizzle128 = 3;
  constexpr int kPromoteTo128Bytes = 2;
  constexpr int kFillWithZeros = 0;

  const uint64_t sizes[] = {uint64_t(rows.width), uint64_t(rows.count)};
  const uint64_t strides[] = {uint64_t(rows.level[0].stride)};
  const uint32_t box[] = {128 / sizeof(uint16_t), uint32_t(box_rows)};
  const uint32_t element_strides[] = {1, 1};
  TensorMap map{};
  driver().encode_tensor_map(&map, kUint16, 2, rows.data, sizes, strides, box, element_strides, kNoInterleave,
                             kSwizzle128, kPromoteTo128Bytes, kFillWithZeros);
  return map;
}

}  // namespace falchion::detail::cuda
