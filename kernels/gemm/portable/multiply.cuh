// A warp's part of the tile: its accumulators, and what one stage adds to them.
//
// Accumulator [i][j][2r + c] of lane l belongs to the part's row 16i + 8r + l/4 and column 8j + 2(l%4) + c.
#pragma once

#include "common/params/portable.hpp"
#include "falchion/common/tensor_view.hpp"
#include "ptx/tma.cuh"
#include "ptx/warp_mma.cuh"

namespace falchion::detail::gemm {

template <PortableConfig C>
class WarpProduct {
  static constexpr int kRows = C.tile.rows / C.tile.warps_down;
  static constexpr int kColumns = C.tile.columns / C.tile.warps_across;
  static constexpr int kSliceBytes = 32;  // of K, for one mma
  using Accumulator = Either<C.compute_type == ComputeType::kInt8, int32_t, float>;

 public:
  static constexpr int kSlices = PortableConfig::kRowBytes / kSliceBytes;

  FALCHION_DEVICE void add(const uint8_t* a, const uint8_t* b, int slice) {
    if constexpr (C.compute_type == ComputeType::kFloat32) {
      FALCHION_ROLLED
      for (int byte = 0; byte < kSliceBytes; byte += 16) add_in_fp32(a, b, slice * kSliceBytes + byte);
    } else {
      add_on_tensor_cores(a, b, slice);
    }
  }

  FALCHION_DEVICE void store(const TensorRef<Word, layout::RowMajor>& tile) const {
    for_each_pair([&](int i, int j, int r) {
      *reinterpret_cast<uint64_t*>(&tile.at({row(i, r), column(j)})) =
          widen_to_word(accumulators_[i][j][2 * r]) | uint64_t{widen_to_word(accumulators_[i][j][2 * r + 1])} << 32;
    });
  }

 private:
  [[nodiscard]] FALCHION_DEVICE int row(int i, int r) const { return first_row_ + 16 * i + 8 * r + lane_ / 4; }
  [[nodiscard]] FALCHION_DEVICE int column(int j) const { return first_column_ + 8 * j + lane_ % 4 * 2; }

  template <class Visit>
  FALCHION_DEVICE static void for_each_pair(Visit visit) {
    FALCHION_UNROLL
    for (int index = 0; index < kRows / 8 * (kColumns / 8); ++index) {
      visit(index / 2 % (kRows / 16), index / (kRows / 8), index % 2);
    }
  }

  /// 16 rows of a slice, as four 8 x 8 matrices. This lane points at the one that `lower` and `later` pick.
  template <OperandConfig F>
  FALCHION_DEVICE void load(uint32_t (&to)[4], const uint8_t* tile, int first_row, int slice, int lower,
                            int later) const {
    const int row = first_row + 8 * lower;
    if constexpr (F.access == Access::kAsync && !F.along_k) {
      const int line = row / 64 * C.step_columns() + 16 * slice + 8 * later + lane_ % 8;
      ptx::load_matrices<true>(to, ptx::shared_address(tile) + ptx::swizzled(line, row % 64 * 2));
    } else {
      const int byte = kSliceBytes * slice + 16 * later;
      ptx::load_matrices<false>(to, ptx::shared_address(tile) + ptx::swizzled(row + lane_ % 8, byte));
    }
    if constexpr (C.rounds) {
      // The tensor cores drop the low 13 bits, which would bias a sum. With half of that unit added first, they round.
      FALCHION_UNROLL
      for (uint32_t& word : to) word += fabsf(float_of(word)) < float_of(kInfinityBits) ? 0x1000 : 0;
    }
  }

  FALCHION_DEVICE void add_on_tensor_cores(const uint8_t* a_tile, const uint8_t* b_tile, int slice) {
    uint32_t a[kRows / 16][4];
    FALCHION_UNROLL
    for (int i = 0; i < kRows / 16; ++i) load<C.a>(a[i], a_tile, first_row_ + 16 * i, slice, lane_ / 8 % 2, lane_ / 16);
    FALCHION_UNROLL
    for (int j = 0; j < kColumns / 8; j += 2) {
      uint32_t b[4];
      load<C.b>(b, b_tile, first_column_ + 8 * j, slice, lane_ / 16, lane_ / 8 % 2);
      FALCHION_UNROLL
      for (int i = 0; i < kRows / 16; ++i) {
        multiply(accumulators_[i][j], a[i], b[0], b[1]);
        multiply(accumulators_[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }

  FALCHION_DEVICE static void multiply(Accumulator (&accumulators)[4], const uint32_t (&a)[4], uint32_t b0,
                                       uint32_t b1) {
    if constexpr (C.compute_type == ComputeType::kInt8)
      ptx::mma<TypeOf<C.a.element>, TypeOf<C.b.element>>(accumulators, a, b0, b1);
    if constexpr (C.compute_type == ComputeType::kBFloat16) ptx::mma<BFloat16, BFloat16>(accumulators, a, b0, b1);
    if constexpr (C.compute_type == ComputeType::kFloat16) ptx::mma<Float16, Float16>(accumulators, a, b0, b1);
    if constexpr (C.compute_type == ComputeType::kTf32) {
      ptx::mma_tf32(accumulators, {float_of(a[0]), float_of(a[1]), float_of(a[2]), float_of(a[3])},
                    {float_of(b0), float_of(b1)});
    }
  }

  /// No tensor core keeps all the bits of FP32.
  FALCHION_DEVICE void add_in_fp32(const uint8_t* a_tile, const uint8_t* b_tile, int byte) {
    const auto four = [&](const uint8_t* tile, int row) {
      return *reinterpret_cast<const float4*>(tile + ptx::swizzled(row, byte));
    };
    for_each_pair([&](int i, int j, int r) {
      FALCHION_UNROLL
      for (int c = 0; c < 2; ++c) {
        const float4 a = four(a_tile, row(i, r));
        const float4 b = four(b_tile, column(j) + c);
        float& sum = accumulators_[i][j][2 * r + c];
        sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
      }
    });
  }

  int lane_ = int(threadIdx.x % 32);
  int first_row_ = int(threadIdx.x / 32 % C.tile.warps_down) * kRows;
  int first_column_ = int(threadIdx.x / 32 / C.tile.warps_down) * kColumns;
  Accumulator accumulators_[kRows / 16][kColumns / 8][4] = {};
};

}  // namespace falchion::detail::gemm
