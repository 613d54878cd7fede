#include "cuda/ops/gemm/sm90/operands.hpp"

#include "cuda/ops/operators.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace falchion::detail::cuda {
namespace {

using enum DType;

int64_t scale_rows(const GemmOperand& f) { return ceil_div(f.rows, f.block.rows); }

Stack padded_stack(WorkspaceParts& workspace, DType dtype, int64_t matrices, int64_t rows, int64_t columns) {
  const int64_t pitch = padded_pitch(columns, dtype);
  return {
      workspace.take(matrices * rows * pitch), dtype, matrices, rows, columns, rows * pitch, pitch, bytes_of(dtype)};
}

/// For a stack whose matrices follow each other.
Rows rows_in(const Stack& stack) {
  const int64_t count = stack.matrices * stack.rows;
  return {stack.data, count, stack.columns, stack.column_stride, stack.dtype, 1, {{count, stack.row_stride}}};
}

PerRow per_row(const Stack& stack) { return {stack.data, stack.row_stride, stack.matrix_stride, stack.dtype}; }

}  // namespace

HopperOperand::HopperOperand(const GemmOperand& given, Prepass prepass, DType element, WorkspaceParts& workspace)
    : side{Feed::kTile, element, {}, StageScales::kNone}, given_(&given), prepass_(prepass) {
  params.rows = int(given.rows);
  if (given.is_packed || prepass == Prepass::kPack) {
    const int64_t bytes = given.packed_layout().bytes();
    side = GemmSide::packed(given.packed_layout());
    data = {.data = given.is_packed ? given.data.data : workspace.take(given.matrices * bytes),
            .matrices = given.matrices,
            .matrix_stride = bytes};
  } else if (prepass == Prepass::kNone) {
    data = stack_of(given.data, given.rows).value_or(data);
    if (!tma_can_address(data)) side.feed = Feed::kTransposed;
  } else {
    data = padded_stack(workspace, element, given.matrices, given.rows, given.columns);
  }
  if (given.global_scale.data) params.scale = per_row(stack_of(given.global_scale, given.rows).value_or(Stack{}));
  if (prepass == Prepass::kAlign || (given.scaled && !is_block_scaled(given))) place_scales(workspace);
}

void HopperOperand::place_scales(WorkspaceParts& workspace) {
  const GemmOperand& f = *given_;
  const bool aligned = prepass_ == Prepass::kAlign;
  const bool by_k_block = aligned || f.block.columns < f.columns || f.block.rows == 128;
  const int64_t k_blocks = aligned || f.block.columns < f.columns ? ceil_div(f.columns, kKBlockColumns) : 1;
  const bool readable =
      !aligned && !f.swizzled && (by_k_block ? f.scale.dtype == kFloat32 : is_floating(f.scale.dtype));

  std::optional<Stack> scales = readable ? stack_of(f.scale, scale_rows(f)) : std::nullopt;
  if (!scales || std::abs(scales->row_stride) >= 1 << 22) {
    const int64_t rows = scale_rows(f);
    uint8_t* const copy = workspace.take(f.matrices * rows * k_blocks * 4);
    scales = {copy, kFloat32, f.matrices, rows, k_blocks, rows * k_blocks * 4, k_blocks * 4, 4};
    scales_ = reinterpret_cast<float*>(copy);
    copies_scales_ = !aligned;
  }
  if (covers_rows(f)) scales->row_stride = 0;
  if (!by_k_block) {
    params.scale = per_row(*scales);
    return;
  }
  side.scales = f.block.rows == 1 ? StageScales::kEach : StageScales::kShared;
  params.scale_shift = f.block.rows == 1 ? 0 : 7;
  params.first_scale = per_row(*scales);
  params.k_block_stride = k_blocks > 1 ? scales->column_stride : 0;
}

void HopperOperand::flatten() {
  const auto even = [&](int64_t matrix_stride, int64_t stride) { return matrix_stride == data.rows * stride; };
  if (!even(data.matrix_stride, data.row_stride) || !even(params.scale.matrix_stride, params.scale.stride)) return;
  if (params.scale_shift != 0 || !even(params.first_scale.matrix_stride, params.first_scale.stride)) return;
  data.rows *= std::exchange(data.matrices, 1);
  params.rows = int(data.rows);
}

void HopperOperand::prepare(const Queue& queue) const {
  const GemmOperand& f = *given_;
  if (prepass_ == Prepass::kCopy) copy(queue, {f.data, rows_in(data)});
  if (prepass_ == Prepass::kWiden) widen(queue, f, rows_in(data));
  if (prepass_ == Prepass::kAlign) align_blocks(queue, f, rows_in(data), scales_);
  if (prepass_ == Prepass::kPack) pack(queue, {f.quantized_rows(), data.data, f.packed_layout(), f.matrices});
  if (copies_scales_) copy_scales(queue, f, scales_);
}

void HopperOperand::add_kernels(std::vector<KernelSource>& sources) const {
  const GemmOperand& f = *given_;
  if (prepass_ == Prepass::kCopy) sources.push_back(copy_kernel(f.data.dtype));
  if (prepass_ == Prepass::kWiden) sources.push_back(widen_kernel(f, data.dtype));
  if (prepass_ == Prepass::kAlign) sources.push_back(align_kernel(f));
  if (prepass_ == Prepass::kPack) sources.push_back(pack_kernel(f.format));
  if (copies_scales_) sources.push_back(copy_scales_kernel(f));
}

HopperOperands::HopperOperands(const GemmProblem& p, const OperandPlan& operand_plan, WorkspaceParts& workspace)
    : w(p.b, operand_plan.w, p.b.data.dtype, workspace),
      x(p.a, operand_plan.x, operand_plan.x_element, workspace),
      problem_(p) {
  if (p.batches() > 1 && p.b.matrices == 1) x.flatten();
  const std::optional<Stack> given = stack_of(p.out, x.data.rows);
  copies_out_ = !given;
  out = given ? *given : padded_stack(workspace, p.out.dtype, x.data.matrices, x.data.rows, p.out.width);

  // A result that runs down its columns is the transposed product's, if nothing tells the two sides apart.
  const bool symmetric = is_plain_store(p) && !p.bias.data && !is_gated(p.activation) && !p.groups &&
                         !p.batch_invariant && w.side.feed != Feed::kPacked && x.data.matrices == w.data.matrices &&
                         bytes_of(x.side.element) == bytes_of(w.side.element);
  if (symmetric && out.column_stride != bytes_of(out.dtype) && out.row_stride == bytes_of(out.dtype)) {
    std::swap(x, w);
    out = out.transposed();
  }
}

GemmShape HopperOperands::shape() const {
  const GemmProblem& p = problem_;
  const bool plain = is_plain_store(p);
  return {.m = x.params.rows,
          .n = w.params.rows,
          .k = p.k(),
          .batches = x.data.matrices,
          .groups = p.groups ? p.groups->groups : 0,
          .x = x.side,
          .w = w.side,
          .out = plain ? out.dtype : kFloat32,
          .activation = p.activation,
          .store = !plain                                                                     ? GemmStore::kProgram
                   : bytes_of(out.dtype) == 2 && tma_can_address(out) && out.columns % 8 == 0 ? GemmStore::kStaged
                                                                                              : GemmStore::kDirect,
          .batch_invariant = p.batch_invariant,
          .may_sum_long = p.precision == Precision::kFp8 && !p.batch_invariant};
}

void HopperOperands::finish(const Queue& queue) const {
  if (copies_out_) copy(queue, {rows_in(out), problem_.out});
}

void HopperOperands::add_kernels(std::vector<KernelSource>& sources) const {
  x.add_kernels(sources);
  w.add_kernels(sources);
  if (copies_out_) sources.push_back(copy_kernel(out.dtype));
}

}  // namespace falchion::detail::cuda
