#include "core/gemm.hpp"

#include "core/problems.hpp"
#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

struct NamedOperand {
  std::string_view name;
  const AnyOperand& operand;
};

void check_apart(const Check& check, Argument written, NamedOperand a, NamedOperand b) {
  check_disjoint(check, written, a.name, a.operand);
  check_disjoint(check, written, b.name, b.operand);
}

void check_workspace(const Check& check, Argument workspace, NamedOperand a, NamedOperand b, Argument out) {
  check.readable(workspace, out);
  check.contiguous(workspace);
  check_apart(check, workspace, a, b);
  check.disjoint(workspace, out);
}

/// Kernels count rows, columns and batches in 32 bits.
void check_size(const Check& check, const GemmProblem& p) {
  check.value(greater(greater(p.out.count, p.n()), p.k()) <= int64_t{1} << 30,
              "the result may have 2^30 rows and columns, and K may be 2^30, but they are ", p.out.count, ", ", p.n(),
              " and ", p.k());
}

/// Leading axes that all the tensors can merge become more rows of one matrix, which shares each tile of the weight.
void merge_batches(GemmProblem& p) {
  const Factor& a = p.a;
  if (a.is_packed || a.swizzled || a.block.rows > 1) return;
  if (a.data.levels * a.scale.levels * a.global_scale.levels * p.out.levels > 1) return;
  p.a.rows *= p.a.matrices;
  p.a.matrices = 1;
}

void check_accumulator(const Check& check, DType accumulator, const Factor& a, const Factor& b) {
  const auto is_plain_integer = [](const Factor& factor) { return is_integer(factor.data.dtype) && !factor.scaled; };
  check.type(is_floating(accumulator) || accumulator == DType::kInt32,
             "accumulator_type must be float32, float16, bfloat16 or int32, but is ", accumulator);
  check.type(accumulator != DType::kInt32 || (is_plain_integer(a) && is_plain_integer(b)),
             "int32 sums need int8 or uint8 on both sides with no scales, but A is ", a.data.dtype, " and B is ",
             b.data.dtype, a.scaled || b.scaled ? ", scaled" : "");
}

}  // namespace

GemmProblem gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out, DType accumulator,
                         const EpilogueSource* epilogue, const std::optional<TensorSpan>& workspace) {
  const Check check("gemm");
  const Argument first{"A", storage_of(a)};
  const Argument output{"out", out};
  const CheckedFactor left = checked_factor(check, "A", a, KAxis::kLast, first);
  const CheckedFactor right = checked_factor(check, "B", b, KAxis::kSecondLast, first);
  const int rank = left.shape.size();
  check.value(rank == 2 || rank == 3, "A must be of rank 2 or 3, but has shape ", left.shape);
  check.value(right.shape.size() == rank, "A is of rank ", rank, " but B is of rank ", right.shape.size());
  check.value(left.shape.back() == right.shape.back(), "A has K = ", left.shape.back(),
              " but B has K = ", right.shape.back());
  check.value(left.factor.matrices == right.factor.matrices, "A has L = ", left.factor.matrices,
              " but B has L = ", right.factor.matrices);
  check.writable(output, first);
  check.type(is_epilogue_type(out.dtype), "out cannot be ", out.dtype);
  check.shape(output, with_width(left.shape, right.factor.rows));
  check_accumulator(check, accumulator, left.factor, right.factor);

  GemmProblem problem{left.factor, right.factor, rows_of(out), {}, accumulator, nullptr};
  check_size(check, problem);
  if (workspace) check_workspace(check, {"workspace", *workspace}, {"A", a}, {"B", b}, output);
  if (!epilogue) {
    check_apart(check, output, {"A", a}, {"B", b});
    return problem;
  }

  CheckedEpilogue checked = checked_epilogue(check, *epilogue, accumulator, output);
  for (const Argument& written : checked.written) check_apart(check, written, {"A", a}, {"B", b});
  for (const auto& [name, value] : epilogue->operands) {
    const auto* const tensor = std::get_if<TensorSpan>(&value);
    if (workspace && tensor) check.disjoint({"workspace", *workspace}, {name, *tensor});
  }
  problem.user_epilogue = std::make_shared<Epilogue>(std::move(checked.epilogue));
  return problem;
}

GemmProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& out,
                           const LinearOptions& options) {
  const Check check("linear");
  const Argument first{"x", storage_of(x)};
  const Argument output{"out", out};
  if (std::holds_alternative<TensorSpan>(x)) check.floating(first);
  if (const auto* dense = std::get_if<TensorSpan>(&w)) {
    check.type(is_floating(dense->dtype),
               "w must be a QuantizedTensor, or in the packed layout of pack(), or float32, ",
               "float16 or bfloat16, but is ", dense->dtype);
  }
  const CheckedFactor input = checked_factor(check, "x", x, KAxis::kLast, first);
  const CheckedFactor weight = checked_factor(check, "w", w, KAxis::kLast, first);
  check.value(weight.shape.size() == 2, "w must have shape (N, K), but has ", weight.shape);
  check.value(input.shape.back() == weight.shape[1], "x has K = ", input.shape.back(),
              " but w has K = ", weight.shape[1]);
  check_dense_output(check, output, with_width(input.shape, weight.shape[0]), first);
  const Rows bias = per_column(check, "bias", options.bias, output, first);
  if (options.bias) check.disjoint(output, {"bias", *options.bias});
  check_apart(check, output, {"x", x}, {"w", w});
  if (options.workspace) {
    check_workspace(check, {"workspace", *options.workspace}, {"x", x}, {"w", w}, output);
    if (options.bias) check.disjoint({"workspace", *options.workspace}, {"bias", *options.bias});
  }

  GemmProblem problem{input.factor, weight.factor, rows_of(out), bias, DType::kFloat32, nullptr};
  check_size(check, problem);
  merge_batches(problem);
  return problem;
}

}  // namespace falchion::detail
