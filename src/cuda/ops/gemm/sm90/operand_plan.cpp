#include "cuda/ops/gemm/sm90/operand_plan.hpp"

#include "common/gemm/config.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace falchion::detail::cuda {
namespace {

using enum DType;

/// From here on, decoding the weights to FP8 first takes less time than it saves.
constexpr int64_t kFp8PrepassTokens = 1280;

bool is_narrow(const GemmOperand& f) { return is_block_scaled(f) || is_fp8(f); }

template <GemmOperand GemmProblem::* Side>
Refusal<GemmProblem> refusal_of(const GemmProblem& problem) {
  static constexpr char kName = Side == &GemmProblem::a ? 'A' : 'B';
  const GemmOperand& f = problem.*Side;
  if (f.global_scale.data && !stack_of(f.global_scale, f.rows)) {
    return [](const GemmProblem&) {
      return concat("global scales must be evenly spaced, but those of ", kName, " are not");
    };
  }
  if (is_block_scaled(f)) return nullptr;
  if (f.data.dtype == kFloat4E2M1FNx2) {
    return [](const GemmProblem&) {
      return concat("4-bit elements must be nvfp4 or mxfp4, paired along K, but those of ", kName, " are not");
    };
  }
  const bool along = f.block.columns == kKBlockColumns || f.block.columns >= f.columns;
  const bool down = f.block.rows == 1 || f.block.rows == 128 || covers_rows(f);
  const bool across = f.block.matrices == 1 || f.block.matrices >= f.matrices;
  if (!f.scaled || (is_fp8(f) && along && down && across)) return nullptr;
  return [](const GemmProblem& p) {
    const GemmOperand& side = p.*Side;
    return concat(
        "scales must be those of nvfp4 or an MX format, or on FP8 cover 1 or 128 rows or all, by 128 columns ",
        "or all, but ", kName, " is ", side.data.dtype, " with a ", side.scale.dtype, " scale for ", side.block.rows,
        " by ", side.block.columns, " in ", side.block.matrices, " of its matrices");
  };
}

std::string types_of(const GemmProblem& p) { return concat("A is ", p.a.data.dtype, " and B is ", p.b.data.dtype); }

/// Lines may run along K, or for a 16-bit product down the rows.
bool tma_can_feed(const GemmOperand& f, bool may_transpose) {
  const std::optional<Stack> stack = stack_of(f.data, f.rows);
  return stack && (tma_can_address(*stack) || (may_transpose && tma_can_address(stack->transposed())));
}

/// Weights that take room beside the tokens are of one matrix, and then the tokens can be cut into equal parts.
int64_t tokens_per_pass_of(const GemmProblem& p, const OperandPlan& operand_plan) {
  constexpr int64_t kGrain = 128;  // of a tile of swizzled scales, and of the tallest block
  const bool converts_tokens = operand_plan.x == Prepass::kWiden || operand_plan.x == Prepass::kAlign;
  const bool both_take_room = converts_tokens && (operand_plan.w == Prepass::kPack || operand_plan.uses_fp8_prepass);
  if (!both_take_room || p.batches() > 1 || p.groups || p.user_epilogue) return p.m();
  // Swizzled scales can be cut only between their tiles.
  if (p.m() <= kGrain || (p.a.swizzled && p.a.block.rows > 1)) return p.m();
  const int64_t scale_bytes = operand_plan.x == Prepass::kAlign ? 4 * ceil_div(p.k(), kKBlockColumns) : 0;
  const int64_t token_bytes = padded_pitch(p.k(), operand_plan.x_element) + scale_bytes;
  const int64_t weight_bytes =
      operand_plan.uses_fp8_prepass ? p.n() * (padded_pitch(p.k(), kUint8) + 4) : p.b.packed_layout().bytes();
  const int64_t room = 2 * greater(p.m(), p.n()) * p.k() - weight_bytes;
  if (p.m() * token_bytes <= room) return p.m();
  const int64_t passes = ceil_div(p.m(), greater(room / token_bytes / kGrain, 1) * kGrain);
  return lesser(round_up(ceil_div(p.m(), passes), kGrain), p.m());
}

}  // namespace

bool is_plain_store(const GemmProblem& p) {
  if (p.user_epilogue) return false;
  if (p.accumulator == kInt32) return p.out.dtype == kInt32;
  return is_floating(p.out.dtype) && (p.accumulator == kFloat32 || p.accumulator == p.out.dtype);
}

Refusal<GemmProblem> hopper_refusal(const GemmProblem& problem) {
  using P = const GemmProblem&;
  const DType x = problem.a.data.dtype;
  const DType w = problem.b.data.dtype;
  if (problem.k() == 0) return [](P) { return concat("K must not be 0"); };
  if (problem.b.matrices == 0 && problem.groups) return [](P) { return concat("there must be a group"); };
  if (problem.a.is_packed) return [](P) { return concat("A must not be packed; give it as a QuantizedTensor"); };
  if (problem.groups && (!is_plain_store(problem) || is_integer(x))) {
    return [](P p) {
      return concat("groups need float32 sums and a floating-point out with no epilogue, but ", p.accumulator,
                    " sums of ", p.a.data.dtype, " go to ", p.out.dtype, p.user_epilogue ? " through one" : "");
    };
  }
  if (const auto refusal = refusal_of<&GemmProblem::a>(problem)) return refusal;
  if (const auto refusal = refusal_of<&GemmProblem::b>(problem)) return refusal;
  if (is_integer(x) || (is_integer(w) && !problem.b.has_integer_format())) {
    if (problem.accumulator == kInt32) return nullptr;
    return [](P p) { return concat("integers need int32 sums, but ", types_of(p), ", with ", p.accumulator, " sums"); };
  }
  if (x == kFloat32 && w == kFloat32) {
    if (problem.precision == Precision::kFast) return nullptr;
    return [](P) { return concat("float32 runs here only as TF32, with precision \"fast\""); };
  }
  if (x == kFloat32 || w == kFloat32) {
    return [](P p) { return concat("float32 multiplies only float32, but ", types_of(p)); };
  }
  if (is_narrow(problem.b) || x == w || is_fp8(problem.a) || (is_block_scaled(problem.a) && w == kBFloat16))
    return nullptr;
  return [](P p) {
    return concat("A must be exact in the type of B, which here means B of bfloat16, or both of float16, but ",
                  types_of(p));
  };
}

OperandPlan::OperandPlan(const GemmProblem& p, bool tokens_rounded) : x_element(p.a.data.dtype) {
  const DType w_element = p.b.data.dtype;
  const bool may_transpose = bytes_of(x_element) == 2 && x_element == w_element;
  const bool takes_fp8 = is_fp8(p.b) || is_mx(p.b) || tokens_rounded;
  const bool fast = p.precision != Precision::kExact;
  if (is_block_scaled(p.b)) {
    if (!p.b.is_packed) w = Prepass::kPack;
  } else if (!tma_can_feed(p.b, may_transpose)) {
    w = Prepass::kCopy;
  }

  if (takes_fp8 && is_mx(p.a) && fast) {
    x = Prepass::kAlign;
    if (x_element != kFloat8E5M2) x_element = kFloat8E4M3FN;
  } else if (is_narrow(p.a) && !(takes_fp8 && is_fp8(p.a))) {
    x = Prepass::kWiden;
    x_element = w_element == kFloat16 ? kFloat16 : kBFloat16;
  } else {
    // Batches that share their weights are worth a copy that makes them one matrix. A group starts on any token, but a
    // line of TMA's only on a multiple of 16 bytes.
    const bool scattered = p.b.matrices == 1 && p.a.data.levels > 1;
    if (scattered || !tma_can_feed(p.a, may_transpose && !p.groups)) x = Prepass::kCopy;
  }

  may_use_fp8_prepass = p.b.is_packed && bytes_of(x_element) == 1 && (fast || is_exact_in_fp8(p.b.format)) &&
                        p.b.matrices == 1 && !p.groups && !p.batch_invariant && p.precision != Precision::kFp8;
  uses_fp8_prepass = may_use_fp8_prepass && p.out.count >= kFp8PrepassTokens;
  tokens_per_pass = tokens_per_pass_of(p, *this);
}

GemmProblem some_tokens(GemmProblem p, int64_t first, int64_t count) {
  GemmOperand& a = p.a;
  const auto cut = [&](Rows& rows, int64_t tokens_per_row) {
    if (rows.data) rows.data = rows.row(first / tokens_per_row);
    rows.count = rows.level[0].size = ceil_div(count, tokens_per_row);
  };
  if (a.swizzled) a.scale.data += a.quantized_rows().swizzle()({first, 0}) * a.scale.column_stride;
  if (!a.swizzled) cut(a.scale, a.block.rows);
  for (Rows* rows : {&a.data, &a.global_scale, &p.out}) cut(*rows, 1);
  a.rows = count;
  return p;
}

}  // namespace falchion::detail::cuda
