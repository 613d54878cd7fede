// a @ b.T through an epilogue, for any types, scales and strides, on sm_80 and later.
//
// Both factors reach shared memory in one type that holds their values exactly, block scales applied. From there on
// it is a plain multistage GEMM: every warp loads, and every warp multiplies.
#pragma once

#include "gemm/patch.cuh"
#include "gemm/portable/load.cuh"
#include "gemm/portable/multiply.cuh"

namespace falchion::detail::gemm {

struct TilePlace {
  int batch;
  int row;
  int column;
};

/// CTAs go across the result in bands of eight tiles, so those that run together share their factors in the L2.
template <PortableTile T>
FALCHION_DEVICE TilePlace place_of_tile(const PortableParams& params) {
  constexpr uint32_t kBand = 8;
  const uint32_t down = ceil_div(uint32_t(params.a.rows), T.rows);
  const uint32_t across = ceil_div(uint32_t(params.b.rows), T.columns);
  const uint32_t tile = blockIdx.x % (down * across);
  const uint32_t band_start = tile / (kBand * across) * kBand;
  const uint32_t band_tiles = lesser(down - band_start, kBand);
  const uint32_t in_band = tile - band_start * across;
  return {int(blockIdx.x / (down * across)), int(band_start + in_band % band_tiles) * T.rows,
          int(in_band / band_tiles) * T.columns};
}

template <PortableConfig C>
FALCHION_DEVICE void multiply_tile(const FactorMatrix& a, const FactorMatrix& b, TilePlace place, uint8_t* shared,
                                   WarpProduct<C>& product) {
  constexpr int kAhead = PortableConfig::kStages - 1;
  const Stages<C> a_stages{shared};
  const Stages<C> b_stages{shared + C.tile.rows * PortableConfig::kRowBytes};
  Loader<C, C.a, C.tile.rows> a_loader(a, place.row);
  Loader<C, C.b, C.tile.columns> b_loader(b, place.column);

  FALCHION_ROLLED
  for (int step = 0; step < kAhead; ++step) {
    a_loader.template advance<false>(step, a_stages);
    b_loader.template advance<false>(step, b_stages);
    ptx::commit_copies();
  }

  int step = 0;
  const auto multiply_until = [&]<bool Inner>(int end) {
    FALCHION_ROLLED
    for (; step < end; ++step) {
      // Past this barrier `step` has arrived for all, and nobody reads the other stages.
      ptx::wait_for_copies<kAhead - 1>();
      __syncthreads();
      FALCHION_UNROLL
      for (int slice = 0; slice < WarpProduct<C>::kSlices; ++slice) {
        product.add(a_stages[step], b_stages[step], slice);
        if (slice == 0) a_loader.template advance<Inner>(step + kAhead, a_stages);
        if (slice == 1) b_loader.template advance<Inner>(step + kAhead, b_stages);
      }
      ptx::commit_copies();
    }
  };
  // With no edge to branch on, the loop's loads fill the gaps between its products. Scalar loads lack the registers.
  if constexpr (C.a.access != Access::kScalar && C.b.access != Access::kScalar) {
    multiply_until.template operator()<true>(lesser(a_loader.inner_steps(), b_loader.inner_steps()) - kAhead);
  }
  multiply_until.template operator()<false>(ceil_div(int(a.factor().columns), C.step_columns()));
}

template <PortableConfig C, Instruction... Program>
FALCHION_DEVICE void portable(const PortableParams& params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  const TilePlace place = place_of_tile<C.tile>(params);
  const FactorMatrix a(params.a, place.batch);
  const FactorMatrix b(params.b, place.batch);
  ptx::wait_for_previous_kernel();

  WarpProduct<C> product;
  multiply_tile<C>(a, b, place, dynamic_shared, product);
  ptx::let_next_kernel_start();

  // The sums change hands in the stages' memory. Eight words of padding put a warp's rows in different banks.
  constexpr int kPitch = C.tile.columns + 8;
  static_assert(C.tile.rows * kPitch * sizeof(Word) <= C.shared_bytes());
  const TensorRef<Word, layout::RowMajor> sums(reinterpret_cast<Word*>(dynamic_shared), kPitch);
  __syncthreads();
  product.store(sums);
  __syncthreads();

  const int top = int(threadIdx.x) / C.tile.columns * C.tile.patch_rows();
  const int column = int(threadIdx.x) % C.tile.columns;
  const MatrixCoord corner(place.row + top, place.column + column - column % PortableTile::kPatchColumns);
  const MatrixCoord extent(params.a.rows, params.b.rows);
  if (corner.row() >= extent.row() || corner.column() >= extent.column()) return;

  const float column_scale = b.global_scale(lesser(place.column + column, int(extent.column()) - 1));
  Patch<C.tile.patch_rows(), Program...>(params.epilogue, place.batch, corner, extent).run([&](int row) {
    Word sum = sums.at({top + row, column});
    if constexpr (C.a.scaled)
      sum = evaluate<Op::kMultiply, DType::kFloat32>(sum, bits_of(a.global_scale(place.row + top + row)));
    if constexpr (C.b.scaled) sum = evaluate<Op::kMultiply, DType::kFloat32>(sum, bits_of(column_scale));
    return sum;
  });
}

}  // namespace falchion::detail::gemm
