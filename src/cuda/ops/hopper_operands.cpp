#include "cuda/ops/hopper_operands.hpp"

#include "cuda/ops/operators.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace falchion::detail::cuda {
namespace {

using enum DType;
using Pass = HopperOperand::Pass;

bool is_block_scaled(const Factor& f) { return f.has_format && has_packed_layout(f.format); }
bool is_mx(const Factor& f) { return is_block_scaled(f) && f.scale.dtype == kFloat8E8M0FNU; }
bool is_fp8(const Factor& f) {
  return !is_block_scaled(f) && (f.data.dtype == kFloat8E4M3FN || f.data.dtype == kFloat8E5M2);
}
bool is_narrow(const Factor& f) { return is_block_scaled(f) || is_fp8(f); }

int64_t scale_rows(const Factor& f) { return ceil_div(f.rows, f.block.rows); }

/// One scale covers the rows of a matrix however many there are, as it does for a whole tensor.
bool covers_rows(const Factor& f) { return f.block.rows != 1 && f.block.rows != 128 && f.block.rows >= f.rows; }

const char* obstacle_in(const Factor& f) {
  if (f.global_scale.data && !stack_of(f.global_scale, f.rows)) return "global scales must be evenly spaced";
  if (is_block_scaled(f)) return nullptr;
  if (f.data.dtype == kFloat4E2M1FNx2) return "4-bit elements must be nvfp4 or mxfp4, paired along K";
  if (!f.scaled) return nullptr;
  const bool along = f.block.columns == kSpanColumns || f.block.columns >= f.columns;
  const bool down = f.block.rows == 1 || f.block.rows == 128 || covers_rows(f);
  const bool across = f.block.matrices == 1 || f.block.matrices >= f.matrices;
  if (is_fp8(f) && along && down && across) return nullptr;
  return "scales must be those of nvfp4 or an MX format, or on FP8 cover 1 or 128 rows or all, by 128 columns or all";
}

Stack padded_stack(WorkspaceParts& workspace, DType dtype, int64_t matrices, int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(columns * bytes_of(dtype), 16);
  return {
      workspace.take(matrices * rows * pitch), dtype, matrices, rows, columns, rows * pitch, pitch, bytes_of(dtype)};
}

/// For a stack whose matrices follow each other.
Rows rows_in(const Stack& stack) {
  const int64_t count = stack.matrices * stack.rows;
  return {stack.data, count, stack.columns, stack.column_stride, stack.dtype, 1, {{count, stack.row_stride}}};
}

PerRow per_row(const Stack& stack) { return {stack.data, stack.row_stride, stack.matrix_stride, stack.dtype}; }

/// Lines may run along K, or for a 16-bit product down the rows.
bool tma_can_feed(const Factor& f, bool may_transpose) {
  const std::optional<Stack> stack = stack_of(f.data, f.rows);
  return stack && (tma_can_address(*stack) || (may_transpose && tma_can_address(stack->transposed())));
}

bool is_plain_store(const GemmProblem& p) {
  if (p.user_epilogue) return false;
  if (p.accumulator == kInt32) return p.out.dtype == kInt32;
  return is_floating(p.out.dtype) && (p.accumulator == kFloat32 || p.accumulator == p.out.dtype);
}

}  // namespace

const char* hopper_obstacle(const GemmProblem& p) {
  const DType x = p.a.data.dtype;
  const DType w = p.b.data.dtype;
  if (p.k() == 0) return "K must not be 0";
  if (p.a.is_packed) return "A must not be packed; give it as a QuantizedTensor";
  if (p.groups && (!is_plain_store(p) || is_integer(x))) return "groups need float32 sums and a floating-point out";
  for (const Factor* factor : {&p.a, &p.b}) {
    if (const char* obstacle = obstacle_in(*factor)) return obstacle;
  }
  if (is_integer(x) || is_integer(w)) return p.accumulator == kInt32 ? nullptr : "integers need int32 sums";
  if (x == kFloat32 || w == kFloat32) {
    if (x != w) return "float32 multiplies only float32; bfloat16 and float16 multiply narrower types";
    return p.precision == Precision::kFast ? nullptr : "float32 runs here only as TF32, with precision \"fast\"";
  }
  if (is_narrow(p.b) || x == w || is_fp8(p.a) || (is_block_scaled(p.a) && w == kBFloat16)) return nullptr;
  return "A must be exact in the type of B, which here means B of bfloat16, or both of float16";
}

int64_t tokens_per_pass(const GemmProblem& p) {
  constexpr int64_t kGrain = 256;
  const bool both_take_room = is_block_scaled(p.a) && is_block_scaled(p.b) && !p.b.is_packed;
  if (!both_take_room || p.batches() > 1 || p.groups || p.user_epilogue) return p.m();
  const int64_t row_bytes = round_up(2 * p.k(), 16);
  const int64_t room = greater(p.m(), p.n()) * row_bytes - p.b.packed_layout().bytes();
  if (p.m() * row_bytes <= room) return p.m();
  const int64_t passes = ceil_div(p.m(), greater(room / row_bytes / kGrain, 1) * kGrain);
  return lesser(round_up(ceil_div(p.m(), passes), kGrain), p.m());
}

GemmProblem some_tokens(GemmProblem p, int64_t first, int64_t count) {
  Factor& a = p.a;
  const auto cut = [&](Rows& rows) {
    if (rows.data) rows.data = rows.row(first);
    rows.count = rows.level[0].size = count;
  };
  if (a.swizzled) a.scale.data += a.quantized_rows().swizzle()({first, 0});
  if (!a.swizzled) cut(a.scale);
  for (Rows* rows : {&a.data, &a.global_scale, &p.out}) cut(*rows);
  a.rows = count;
  return p;
}

HopperOperand::HopperOperand(const Factor& given, Pass pass, DType element, WorkspaceParts& workspace)
    : side{Feed::kTile, element, {}, StageScales::kNone}, given_(&given), pass_(pass) {
  params.rows = int(given.rows);
  if (given.is_packed || pass == Pass::kPack) {
    const int64_t bytes = given.packed_layout().bytes();
    side.feed = Feed::kPacked;
    side.format = given.format;
    data = {.data = given.is_packed ? given.data.data : workspace.take(given.matrices * bytes),
            .matrices = given.matrices,
            .matrix_stride = bytes};
  } else if (pass == Pass::kNone) {
    data = stack_of(given.data, given.rows).value_or(data);
    if (!tma_can_address(data)) side.feed = Feed::kTransposed;
  } else {
    data = padded_stack(workspace, element, given.matrices, given.rows, given.columns);
  }
  if (given.global_scale.data) params.scale = per_row(stack_of(given.global_scale, given.rows).value_or(Stack{}));
  if (pass == Pass::kAlign || (given.scaled && !is_block_scaled(given))) place_scales(workspace);
}

void HopperOperand::place_scales(WorkspaceParts& workspace) {
  const Factor& f = *given_;
  const bool aligned = pass_ == Pass::kAlign;
  const bool by_span = aligned || f.block.columns < f.columns || f.block.rows == 128;
  const int64_t spans = aligned || f.block.columns < f.columns ? ceil_div(f.columns, kSpanColumns) : 1;
  const bool readable = !aligned && !f.swizzled && (by_span ? f.scale.dtype == kFloat32 : is_floating(f.scale.dtype));

  std::optional<Stack> scales = readable ? stack_of(f.scale, scale_rows(f)) : std::nullopt;
  if (!scales) {
    const int64_t rows = scale_rows(f);
    uint8_t* const copy = workspace.take(f.matrices * rows * spans * 4);
    scales = {copy, kFloat32, f.matrices, rows, spans, rows * spans * 4, spans * 4, 4};
    scales_ = reinterpret_cast<float*>(copy);
    copies_scales_ = !aligned;
  }
  if (covers_rows(f)) scales->row_stride = 0;
  if (!by_span) {
    params.scale = per_row(*scales);
    return;
  }
  side.scales = f.block.rows == 1 ? StageScales::kEach : StageScales::kShared;
  params.scale_shift = f.block.rows == 1 ? 0 : 7;
  params.first_scale = per_row(*scales);
  params.span_stride = spans > 1 ? scales->column_stride : 0;
}

void HopperOperand::flatten() {
  const auto even = [&](int64_t matrix_stride, int64_t stride) { return matrix_stride == data.rows * stride; };
  if (!even(data.matrix_stride, data.row_stride) || !even(params.scale.matrix_stride, params.scale.stride)) return;
  if (params.scale_shift != 0 || !even(params.first_scale.matrix_stride, params.first_scale.stride)) return;
  data.rows *= std::exchange(data.matrices, 1);
  params.rows = int(data.rows);
}

void HopperOperand::prepare(const Queue& queue) const {
  const Factor& f = *given_;
  if (pass_ == Pass::kCopy) copy(queue, {f.data, rows_in(data)});
  if (pass_ == Pass::kWiden) widen(queue, f, rows_in(data));
  if (pass_ == Pass::kAlign) align_blocks(queue, f, rows_in(data), scales_);
  if (pass_ == Pass::kPack) pack(queue, {f.quantized_rows(), data.data, f.packed_layout(), f.matrices});
  if (copies_scales_) copy_scales(queue, f, scales_);
}

void HopperOperand::add_kernels(std::vector<KernelSource>& sources) const {
  const Factor& f = *given_;
  if (pass_ == Pass::kCopy) sources.push_back(copy_kernel(f.data.dtype));
  if (pass_ == Pass::kWiden) sources.push_back(widen_kernel(f, data.dtype));
  if (pass_ == Pass::kAlign) sources.push_back(align_kernel(f));
  if (pass_ == Pass::kPack) sources.push_back(pack_kernel(f.format));
  if (copies_scales_) sources.push_back(copy_scales_kernel(f));
}

/// The products are in FP8 if both sides can be, and otherwise tokens take the weights' type, or BF16.
struct HopperOperands::Passes {
  Pass x;
  Pass w;
  DType x_element;

  explicit Passes(const GemmProblem& p) : x_element(p.a.data.dtype) {
    const DType w_element = p.b.data.dtype;
    const bool may_transpose = bytes_of(x_element) == 2 && x_element == w_element;
    const bool takes_fp8 = is_fp8(p.b) || is_mx(p.b);
    if (is_block_scaled(p.b)) {
      w = p.b.is_packed ? Pass::kNone : Pass::kPack;
    } else {
      w = tma_can_feed(p.b, may_transpose) ? Pass::kNone : Pass::kCopy;
    }

    if (takes_fp8 && is_mx(p.a) && p.precision == Precision::kFast) {
      x = Pass::kAlign;
      if (x_element != kFloat8E5M2) x_element = kFloat8E4M3FN;
    } else if (is_narrow(p.a) && !(takes_fp8 && is_fp8(p.a))) {
      x = Pass::kWiden;
      x_element = w_element == kFloat16 ? kFloat16 : kBFloat16;
    } else {
      // Batches that share their weights are worth a copy that makes them one matrix. A group starts on any token, but
      // a line of TMA's only on a multiple of 16 bytes.
      const bool scattered = p.b.matrices == 1 && p.a.data.levels > 1;
      x = !scattered && tma_can_feed(p.a, may_transpose && !p.groups) ? Pass::kNone : Pass::kCopy;
    }
  }
};

HopperOperands::HopperOperands(const GemmProblem& problem, WorkspaceParts& workspace)
    : HopperOperands(problem, Passes(problem), workspace) {}

HopperOperands::HopperOperands(const GemmProblem& p, const Passes& passes, WorkspaceParts& workspace)
    : w(p.b, passes.w, p.b.data.dtype, workspace), x(p.a, passes.x, passes.x_element, workspace), problem_(p) {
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
          .batch_invariant = p.batch_invariant};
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
