// a @ b.T through an epilogue, for any types, scales and strides, on sm_80 and later.
//
// Both operands reach shared memory in one type that holds their values exactly, block scales applied. From there on
// it is a plain multistage GEMM: every warp loads, and every warp multiplies.
#pragma once

#include "gemm/epilogue/activate.cuh"
#include "gemm/epilogue/patch.cuh"
#include "gemm/portable/load.cuh"
#include "gemm/portable/multiply.cuh"
#include "gemm/sm90/groups.cuh"

namespace falchion::detail::gemm {

struct TilePlace {
  int batch;
  int group;  ///< negative for a CTA that the offsets leave with nothing to do
  int row;
  int end_row;  ///< of the matrix or the group
  int column;
};

/// CTAs go across the result in bands of eight tiles, so those that run together share their operands in the L2.
template <PortableConfig C>
FALCHION_DEVICE TilePlace place_of_tile(const PortableParams& params) {
  constexpr uint32_t kBand = 8;
  const uint32_t down = params.tiles_down;
  const uint32_t across = ceil_div(uint32_t(params.b.rows), C.tile.columns);
  const uint32_t tile = blockIdx.x % (down * across);
  const uint32_t band_start = tile / (kBand * across) * kBand;
  const uint32_t band_tiles = lesser(down - band_start, kBand);
  const uint32_t in_band = tile - band_start * across;
  const int tile_row = int(band_start + in_band % band_tiles);
  const int column = int(in_band / band_tiles) * C.tile.columns;
  if constexpr (C.grouped) {
    ptx::wait_for_previous_kernel();  // it may be writing the offsets
    const Group group = GroupFinder<C.tile.rows>().find(params.groups, tile_row);
    if (group.index < 0) return {.group = -1};
    return {0, group.index, group.first_token + (tile_row - group.first_tile) * C.tile.rows, group.end_token, column};
  } else {
    return {int(blockIdx.x / (down * across)), 0, tile_row * C.tile.rows, int(params.a.rows), column};
  }
}

/// Applies the global scales and the bias to the FP32 sums of one column.
template <PortableConfig C>
class ColumnScaleBias {
 public:
  /// A column past the end repeats the last one.
  FALCHION_DEVICE ColumnScaleBias(const OperandMatrix& b, const Rows& bias, int group, int column) {
    column = lesser(column, int(b.operand().rows) - 1);
    if constexpr (C.b.scaled) scale_ = b.global_scale(column);
    if (bias.data)
      bias_ = load_float(bias.data + group * bias.level[0].stride + column * bias.column_stride, bias.dtype);
  }

  FALCHION_DEVICE float operator()(Word sum, float row_scale) const {
    float value = float_of(sum);
    if constexpr (C.scales_rows()) value = __fmul_rn(value, row_scale);
    if constexpr (C.b.scaled) value = __fmul_rn(value, scale_);
    return value + bias_;
  }

 private:
  float scale_ = 1;
  float bias_ = -0.0F;  // adding that changes nothing, not even the sign of a zero
};

template <PortableConfig C>
FALCHION_DEVICE void multiply_tile(const OperandMatrix& a, const OperandMatrix& b, TilePlace place, uint8_t* shared,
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
  multiply_until.template operator()<false>(ceil_div(int(a.operand().columns), C.step_columns()));
}

template <PortableConfig C, Instruction... Program>
FALCHION_DEVICE void portable(const PortableParams& params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  const TilePlace place = place_of_tile<C>(params);
  if (place.group < 0) return;
  const OperandMatrix a(params.a, place.batch);
  const OperandMatrix b(params.b, C.grouped ? place.group : place.batch);
  if constexpr (!C.grouped) ptx::wait_for_previous_kernel();

  WarpProduct<C> product;
  multiply_tile<C>(a, b, place, dynamic_shared, product);
  ptx::let_next_kernel_start();

  // Accumulators pass through the stages' memory. Eight words of padding put a warp's rows in different banks.
  constexpr int kPitch = C.tile.columns + 8;
  static_assert(C.tile.rows * kPitch * sizeof(Word) <= C.shared_bytes());
  const TensorRef<Word, layout::RowMajor> sums(reinterpret_cast<Word*>(dynamic_shared), kPitch);
  __syncthreads();
  product.store(sums);
  __syncthreads();

  // Columns are now those of the result. A gated activation makes one of two sums, and so halves each patch's rows.
  constexpr int kSums = is_gated(C.activation) ? 2 : 1;
  constexpr int kColumns = C.tile.columns / kSums;
  constexpr int kPatchRows = C.tile.patch_rows() / kSums;
  const int top = int(threadIdx.x) / kColumns * kPatchRows;
  const int column = int(threadIdx.x) % kColumns;
  const MatrixCoord corner(place.row + top, place.column / kSums + column - column % PortableTile::kPatchColumns);
  const MatrixCoord extent(place.end_row, params.b.rows / kSums);
  if (corner.row() >= extent.row() || corner.column() >= extent.column()) return;

  const ColumnScaleBias<C> first(b, params.bias, place.group, place.column + kSums * column);
  const ColumnScaleBias<C> last(b, params.bias, place.group, place.column + kSums * column + kSums - 1);
  Patch<kPatchRows, Program...>(params.epilogue, place.batch, corner, extent).run([&](int row) {
    const Word* const sum = &sums.at({top + row, kSums * column});
    const float row_scale = C.scales_rows() ? a.global_scale(place.row + top + row) : 1;
    if constexpr (C.compute_type == ComputeType::kInt8) {
      return sum[0];
    } else if constexpr (is_gated(C.activation)) {
      return bits_of(activate<C.activation>(first(sum[0], row_scale), last(sum[1], row_scale), params.swiglu_limit));
    } else {
      return bits_of(activate<C.activation>(first(sum[0], row_scale)));
    }
  });
}

}  // namespace falchion::detail::gemm
