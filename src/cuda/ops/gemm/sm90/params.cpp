#include "cuda/ops/gemm/sm90/params.hpp"

#include <random>

#include "cuda/runtime/tensor_map.hpp"

namespace falchion::detail::cuda {
namespace {

TensorMap map_of(const HopperOperand& operand, int box_rows) {
  if (operand.side.feed == Feed::kPacked) return {};
  if (operand.side.feed == Feed::kTransposed) return swizzled_tile_map(operand.data.transposed(), 64);
  return swizzled_tile_map(operand.data, box_rows);
}

/// The tiles that run together touch the fewest bytes when their tokens and their weights weigh the same.
int band_tokens(const GemmShape& shape) {
  const bool nibbles = shape.w.feed == Feed::kPacked && info_of(shape.w.format).elements_per_byte() == 2;
  return nibbles && bytes_of(shape.x.element) == 2 ? 1024 : 2048;
}

}  // namespace

GemmParams params_for(const GemmProblem& p, const HopperOperands& operands, const GemmPlan& plan) {
  const GemmShape shape = operands.shape();
  const GemmConfig& config = plan.config;
  const GemmTile& tile = config.tile;
  const HopperOperand& left = tile.tokens_left ? operands.x : operands.w;
  const HopperOperand& right = tile.tokens_left ? operands.w : operands.x;
  const Stack& out = operands.out;
  const bool whole_right = plan.multicast > 1 || right.side.feed == Feed::kTransposed;
  const int right_rows = whole_right ? tile.width : lesser(tile.width, right.params.rows);
  const TileCounts tiles = tile_counts(shape, tile, plan.multicast);
  const int64_t pair_bytes = 2 * int64_t{bytes_of(out.dtype)};
  return {.left_map = map_of(left, tile.height()),
          .right_map = map_of(right, right_rows / plan.multicast),
          .out_map = config.store == GemmStore::kStaged
                         ? swizzled_tile_map(out, config.chunk_width(), config.chunk_row_bytes())
                         : TensorMap{},
          .k_blocks = int(ceil_div(shape.k, kKBlockColumns)),
          .stages = plan.stages,
          .stage_bytes = config.left_bytes() + config.right_bytes() / tile.width * right_rows,
          .split = Divisor::of(plan.split),
          .multicast = plan.multicast,
          .prefetch_k_blocks = plan.prefetch_k_blocks,
          .weights_read_once = !tile.tokens_left && shape.batches <= operands.w.data.matrices &&
                               shape.m <= tile.width * greater(shape.groups / 2, 1),
          .weight_for_each_batch = operands.w.data.matrices > 1,
          .may_round = p.precision != Precision::kExact,
          .token_tiles = uint32_t(tiles.tokens),
          .row_tiles = Divisor::of(uint32_t(tiles.rows)),
          .band_tiles = uint32_t(band_tokens(shape) / (tile.tokens() * (tile.tokens_left ? plan.multicast : 1))),
          .batches = uint32_t(shape.batches),
          .groups = p.groups.value_or(GroupOffsets{}),
          .packed = left.data.data,
          .packed_stride = left.data.matrix_stride,
          .summaries_offset = config.packed() ? p.b.packed_layout().summary_offset(0) : 0,
          .left = left.params,
          .right = right.params,
          .bias = {p.bias.data, p.bias.column_stride, p.groups ? p.bias.level[0].stride : 0, p.bias.dtype},
          .out = {out.data, out.column_stride, out.row_stride, out.matrix_stride,
                  out.columns % 2 == 0 && 2 * out.column_stride == pair_bytes && is_aligned(out.data, pair_bytes) &&
                      out.row_stride % pair_bytes == 0 && out.matrix_stride % pair_bytes == 0},
          .swiglu_limit = p.swiglu_limit};
}

uint64_t stream_password() {
  static const uint64_t password = uint64_t{std::random_device()()} << 32 | std::random_device()() | 1;
  return password;
}

StreamParams stream_params(const GemmPlan& plan, WorkspaceParts& workspace) {
  if (!plan.config.stream_k) return {};
  const int64_t threads = int64_t{plan.ctas} * plan.config.tile.consumers();
  return {
      .whole_tiles = uint32_t(plan.whole_tiles),
      .share = uint32_t(plan.share),
      .partials = reinterpret_cast<float*>(workspace.take(threads * plan.config.tile.width / 2 * int{sizeof(float)})),
      .flags = reinterpret_cast<uint64_t*>(workspace.take(threads / 32 * int{sizeof(uint64_t)})),
      .password = stream_password()};
}

}  // namespace falchion::detail::cuda
