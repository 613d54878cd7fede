#include "cuda/runtime/tensor_map.hpp"

#include "cuda/runtime/driver.hpp"

namespace falchion::detail::cuda {

bool tma_can_address(const Stack& stack) {
  const auto fits = [](int64_t stride) { return stride > 0 && stride % 16 == 0 && stride < int64_t{1} << 40; };
  const int element = bytes_of(stack.dtype);
  return stack.column_stride == element && is_aligned(stack.data, 16) && fits(stack.row_stride) &&
         stack.row_stride >= stack.columns * element && (stack.matrices == 1 || fits(stack.matrix_stride));
}

TensorMap swizzled_tile_map(const Stack& stack, int box_rows, int box_row_bytes) {
  constexpr int kUint8 = 0;              // CU_TENSOR_MAP_DATA_TYPE_UINT8
  constexpr int kUint16 = 1;             // CU_TENSOR_MAP_DATA_TYPE_UINT16
  constexpr int kTf32 = 11;              // CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
  constexpr int kNoInterleave = 0;       // CU_TENSOR_MAP_INTERLEAVE_NONE
  constexpr int kSwizzle64 = 2;          // CU_TENSOR_MAP_SWIZZLE_64B
  constexpr int kSwizzle128 = 3;         // CU_TENSOR_MAP_SWIZZLE_128B
  constexpr int kPromoteTo128Bytes = 2;  // CU_TENSOR_MAP_L2_PROMOTION_L2_128B
  constexpr int kFillWithZeros = 0;      // CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE

  const int element = bytes_of(stack.dtype);
  const uint64_t sizes[] = {uint64_t(stack.columns), uint64_t(stack.rows), uint64_t(stack.matrices)};
  const uint64_t strides[] = {uint64_t(stack.row_stride),
                              uint64_t(stack.matrices == 1 ? stack.row_stride : stack.matrix_stride)};
  const uint32_t box[] = {uint32_t(box_row_bytes / element), uint32_t(box_rows), 1};
  const uint32_t element_strides[] = {1, 1, 1};
  TensorMap map{};
  driver().encode_tensor_map(&map,
                             element == 1   ? kUint8
                             : element == 2 ? kUint16
                                            : kTf32,
                             3, stack.data, sizes, strides, box, element_strides, kNoInterleave,
                             box_row_bytes == 64 ? kSwizzle64 : kSwizzle128, kPromoteTo128Bytes, kFillWithZeros);
  return map;
}

}  // namespace falchion::detail::cuda
