#include "cuda/ops/gemm/sm80/operands.hpp"

#include "cuda/ops/gemm/sm90/operand_plan.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

using enum DType;

constexpr int kCopyBytes = 16;

bool can_copy_async(const GemmOperand& f) { return has_aligned_rows(f.data, kCopyBytes) && stack_of(f.data, f.rows); }

bool has_block_scales(const GemmOperand& f) { return is_fp8(f) && f.scaled && f.block.columns < f.columns; }

/// Of an FP8 operand.
std::optional<Stack> scales_of(const GemmOperand& f) { return stack_of(f.scale, ceil_div(f.rows, f.block.rows)); }

bool can_read_scales(const GemmOperand& f) {
  if (f.swizzled || f.block.matrices > 1 || !scales_of(f)) return false;
  return has_block_scales(f) ? f.scale.dtype == kFloat32 : is_floating(f.scale.dtype);
}

PerRow per_row(const std::optional<Stack>& stack) {
  return stack ? PerRow{stack->data, stack->row_stride, stack->matrix_stride, stack->dtype} : PerRow{};
}

int64_t bytes_of_copy(const Rows& given) { return given.count * padded_pitch(given.width, given.dtype); }

/// The rows that the kernel uses: those given, or their copy.
Rows in_use(const Rows& given, std::optional<uint8_t*> copy) {
  if (!copy) return given;
  Rows rows = padded_rows(given.count, given.width, given.dtype);
  rows.data = *copy;
  return rows;
}

/// Whether each run of four results, or of two after a gated activation, is one aligned vector of the tokens' type.
bool stores_runs(const GemmProblem& p, const Stack& out) {
  const int64_t bytes = is_gated(p.activation) ? 4 : 8;
  return out.dtype == p.a.data.dtype && out.column_stride == 2 && p.n() % 4 == 0 && is_aligned(out.data, bytes) &&
         out.row_stride % bytes == 0 && out.matrix_stride % bytes == 0;
}

}  // namespace

Refusal<GemmProblem> ampere_refusal(const GemmProblem& problem) {
  using P = const GemmProblem&;
  const GemmOperand& x = problem.a;
  const GemmOperand& w = problem.b;
  if (x.scaled || (x.data.dtype != kBFloat16 && x.data.dtype != kFloat16)) {
    return [](P p) {
      return concat("A must be unscaled bfloat16 or float16, but is ", p.a.scaled ? "scaled " : "", p.a.data.dtype);
    };
  }
  if (!is_plain_store(problem)) {
    return [](P p) {
      return concat("it needs float32 sums and a floating-point out with no epilogue, but ", p.accumulator,
                    " sums go to ", p.out.dtype, p.user_epilogue ? " through one" : "");
    };
  }
  if (!is_block_scaled(w) && !is_fp8(w) && (w.scaled || w.data.dtype != x.data.dtype)) {
    return [](P p) {
      return concat("B must be in one of the formats, FP8, or unscaled and of the type of A, but A is ", p.a.data.dtype,
                    " and B is ", p.b.scaled ? "scaled " : "", p.b.data.dtype);
    };
  }
  if (problem.k() == 0 || problem.k() % (is_fp8(w) ? kCopyBytes : kCopyBytes / 2) != 0) {
    return [](P p) { return concat("K must be a positive multiple of ", is_fp8(p.b) ? 16 : 8, ", but is ", p.k()); };
  }
  if (has_block_scales(w) && w.block.columns != kKBlockColumns) {
    return
        [](P p) { return concat("a scale of FP8 must cover 128 columns or all, but one covers ", p.b.block.columns); };
  }
  // The portable kernel reads any 16-bit weights in place, which is faster than to copy them first.
  if (w.data.dtype == x.data.dtype && !can_copy_async(w)) {
    return [](P) { return concat("the rows of a 16-bit B must run along K, evenly spaced and aligned to 16 bytes"); };
  }
  if (w.global_scale.data && !stack_of(w.global_scale, w.rows)) {
    return [](P) { return concat("the global scales of B must be evenly spaced"); };
  }
  return nullptr;
}

AmpereOperands::AmpereOperands(const GemmProblem& problem, WorkspaceParts& workspace) : problem_(problem) {
  const GemmOperand& x = problem.a;
  const GemmOperand& w = problem.b;
  if (!can_copy_async(x)) tokens_ = workspace.take(bytes_of_copy(x.data));
  if (!stack_of(problem.out, x.rows)) results_ = workspace.take(bytes_of_copy(problem.out));
  if (is_fp8(w) && !can_copy_async(w)) weights_ = workspace.take(bytes_of_copy(w.data));
  if (is_block_scaled(w) && !w.is_packed) packed_ = workspace.take(w.matrices * w.packed_layout().bytes());
  if (is_fp8(w) && w.scaled && !can_read_scales(w)) {
    const int64_t count = w.matrices * ceil_div(w.rows, w.block.rows) * ceil_div(w.columns, w.block.columns);
    scales_ = reinterpret_cast<float*>(workspace.take(count * int{sizeof(float)}));
  }
}

GemmSide AmpereOperands::weights() const {
  const GemmOperand& w = problem_.b;
  if (is_block_scaled(w)) return GemmSide::packed(w.packed_layout());
  return {Feed::kTile, w.data.dtype, {}, has_block_scales(w) ? StageScales::kEach : StageScales::kNone};
}

AmpereParams AmpereOperands::params() const {
  const GemmProblem& p = problem_;
  const GemmOperand& w = p.b;
  const auto operand = [](const GemmOperand& f, const Rows& rows) {
    const Stack stack = stack_of(rows, f.rows).value_or(Stack{});
    return AmpereOperand{stack.data, stack.row_stride, stack.matrix_stride, int(f.rows),
                         per_row(stack_of(f.global_scale, f.rows))};
  };
  const Stack out = stack_of(in_use(p.out, results_), p.m()).value_or(Stack{});
  AmpereParams params{.tokens = operand(p.a, in_use(p.a.data, tokens_)),
                      .weights = operand(w, in_use(w.data, weights_)),
                      .columns = int(p.k()),
                      .scale_rows = int(w.block.rows),
                      .groups = p.groups.value_or(GroupOffsets{}),
                      .bias = {p.bias.data, p.bias.column_stride, p.groups ? p.bias.level[0].stride : 0, p.bias.dtype},
                      .out = {out.data, out.column_stride, out.row_stride, out.matrix_stride, stores_runs(p, out)},
                      .out_dtype = out.dtype,
                      .activation = p.activation,
                      .swiglu_limit = p.swiglu_limit};
  if (is_block_scaled(w)) {
    const PackedLayout layout = w.packed_layout();
    params.weights.data = packed_.value_or(w.data.data);
    params.weights.stride = layout.unit_offset(1, 0);
    params.weights.matrix_stride = w.matrices > 1 ? layout.bytes() : 0;
    params.summaries_offset = layout.summary_offset(0);
  } else if (scales_) {
    const int64_t stride = ceil_div(w.columns, w.block.columns) * int{sizeof(float)};
    const int64_t matrix_stride = w.matrices > 1 ? ceil_div(w.rows, w.block.rows) * stride : 0;
    params.weights.scale = {reinterpret_cast<uint8_t*>(*scales_), stride, matrix_stride, kFloat32};
    params.k_block_stride = sizeof(float);
  } else if (w.scaled) {
    params.weights.scale = per_row(scales_of(w));
    params.k_block_stride = w.scale.column_stride;
  }
  return params;
}

void AmpereOperands::prepare(const Queue& queue) const {
  const GemmOperand& w = problem_.b;
  if (packed_) pack(queue, {w.quantized_rows(), *packed_, w.packed_layout(), w.matrices});
  if (weights_) copy(queue, {w.data, in_use(w.data, weights_)});
  if (scales_) copy_scales(queue, w, *scales_);
  if (tokens_) copy(queue, {problem_.a.data, in_use(problem_.a.data, tokens_)});
}

void AmpereOperands::finish(const Queue& queue) const {
  if (results_) copy(queue, {in_use(problem_.out, results_), problem_.out});
}

void AmpereOperands::add_kernels(std::vector<KernelSource>& sources) const {
  if (packed_) sources.push_back(pack_kernel(problem_.b.format));
  if (weights_) sources.push_back(copy_kernel(problem_.b.data.dtype));
  if (scales_) sources.push_back(copy_scales_kernel(problem_.b));
  if (tokens_) sources.push_back(copy_kernel(problem_.a.data.dtype));
  if (results_) sources.push_back(copy_kernel(problem_.out.dtype));
}

}  // namespace falchion::detail::cuda
