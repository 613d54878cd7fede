#include "core/gemm.hpp"

#include <algorithm>

#include "core/inputs.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 30;

void check_accumulator(const Check& check, DType accumulator, const GemmOperand& a, const GemmOperand& b) {
  const auto is_plain_integer = [](const GemmOperand& operand) {
    return is_integer(operand.data.dtype) && !operand.scaled;
  };
  check.type(is_floating(accumulator) || accumulator == DType::kInt32,
             "accumulator_type must be float32, float16, bfloat16 or int32, but is ", accumulator);
  check.type(accumulator != DType::kInt32 || (is_plain_integer(a) && is_plain_integer(b)),
             "int32 sums need int8 or uint8 on both sides with no scales, but A is ", a.data.dtype, " and B is ",
             b.data.dtype, a.scaled || b.scaled ? ", scaled" : "");
}

/// `offsets` is null for a product that is not grouped.
void check_shapes(const Check& check, const CheckedOperand& a, const CheckedOperand& b, const TensorSpan* offsets) {
  const int rank = a.shape.size();
  check.value(rank == 2 || rank == 3, "A must be of rank 2 or 3, but has shape ", a.shape);
  if (offsets) {
    check.value(a.operand.matrices == 1, "A must have shape (M, K) or (1, M, K), but has ", a.shape);
    check.value(b.shape.size() == 3, "B must be of rank 3, a matrix for each group, but is of rank ", b.shape.size());
  } else {
    check.value(b.shape.size() == rank, "A is of rank ", rank, " but B is of rank ", b.shape.size());
  }
  check.value(a.shape.back() == b.shape.back(), "A has K = ", a.shape.back(), " but B has K = ", b.shape.back());
  check.value(offsets || a.operand.matrices == b.operand.matrices, "A has L = ", a.operand.matrices,
              " but B has L = ", b.operand.matrices);
}

GemmProblem checked_product(const Check& check, const AnyOperand& a, const AnyOperand& b, const TensorSpan& out,
                            const TensorSpan* offsets, const GemmOptions& options) {
  const auto& [accumulator, precision, epilogue, workspace] = options;
  const Argument first{"A", storage_of(a)};
  const Argument output{"out", out};
  const CheckedOperand left = checked_operand(check, "A", a, KAxis::kLast, first);
  const CheckedOperand right = checked_operand(check, "B", b, KAxis::kSecondLast, first);
  check_shapes(check, left, right, offsets);
  check.writable(output, first);
  check.type(is_epilogue_type(out.dtype), "out cannot be ", out.dtype);
  const int64_t m = left.operand.rows;
  const int64_t n = right.operand.rows;
  check.shape(output, !offsets ? with_width(left.shape, n) : out.shape.size() == 3 ? Dims{1, m, n} : Dims{m, n});
  check_accumulator(check, accumulator, left.operand, right.operand);

  GemmProblem problem{.b = right.operand, .out = rows_of(out), .accumulator = accumulator, .precision = precision};
  set_tokens(check, problem, "A", left.operand);
  check_size(check, problem);
  Inputs inputs;
  inputs.add("A", a);
  inputs.add("B", b);
  if (offsets) {
    problem.groups = checked_groups(check, *offsets, problem, first);
    inputs.add("offsets", *offsets);
  }
  inputs.check_workspace(check, workspace, output);
  if (!epilogue) {
    inputs.check_apart(check, output);
    return problem;
  }

  CheckedEpilogue checked = checked_epilogue(check, *epilogue, accumulator, output);
  check.value(!offsets || std::ranges::none_of(checked.epilogue.program, &Instruction::reduces),
              "the epilogue of a grouped product may have no sum, max or min, but this one has");
  for (const Argument& written : checked.written) inputs.check_apart(check, written);
  for (const auto& [name, value] : epilogue->operands) {
    const auto* const tensor = std::get_if<TensorSpan>(&value);
    if (workspace && tensor) check.disjoint({"workspace", *workspace}, {name, *tensor});
  }
  problem.user_epilogue = std::make_shared<Epilogue>(std::move(checked.epilogue));
  return problem;
}

}  // namespace

void set_tokens(const Check& check, GemmProblem& problem, std::string_view name, const GemmOperand& tokens) {
  if (tokens.has_integer_format()) {
    check.fail(Error::Kind::kType, name, " is ", info_of(tokens.format).name,
               ", but integer formats are only for weights");
  }
  const bool dense = is_floating(tokens.data.dtype) && !tokens.scaled;
  check.type(dense || !problem.b.integers.has_column_order, "a weight with an order of columns needs ", name,
             " to be float32, float16 or bfloat16 with no scales, but it is ", tokens.data.dtype,
             tokens.scaled ? ", scaled" : "");
  problem.a = tokens;
  problem.b.integers.value_type = dense ? tokens.data.dtype : DType::kBFloat16;
}

Precision parse_precision(const Check& check, std::string_view name) {
  if (name == "exact") return Precision::kExact;
  if (name == "fast") return Precision::kFast;
  if (name == "fp8") return Precision::kFp8;
  check.fail(Error::Kind::kValue, "precision must be one of exact, fast, fp8, but is '", name, "'");
}

GemmProblem gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out, const GemmOptions& options) {
  return checked_product(Check("gemm"), a, b, out, nullptr, options);
}

GemmProblem grouped_gemm_problem(const AnyOperand& a, const AnyOperand& b, const TensorSpan& out,
                                 const TensorSpan& offsets, const GemmOptions& options) {
  return checked_product(Check("grouped_gemm"), a, b, out, &offsets, options);
}

GroupOffsets checked_groups(const Check& check, const TensorSpan& offsets, const GemmProblem& problem, Argument first) {
  const int64_t groups = problem.b.matrices;
  check.readable({"offsets", offsets}, first);
  check.type(offsets.dtype == DType::kInt32, "offsets must be int32, but is ", offsets.dtype);
  check.value(offsets.shape == Dims{groups}, "offsets must have an end for each of ", groups, " groups, but has shape ",
              offsets.shape);
  return {static_cast<const int32_t*>(offsets.data), offsets.strides[0], int(groups), int(problem.m())};
}

void check_offsets(const Check& check, const GroupOffsets& groups) {
  int32_t start = 0;
  for (int group = 0; group < groups.groups; ++group) {
    const int32_t end = groups.ends[group * groups.stride];
    check.value(end >= start, "offsets must not decrease or be negative, but offsets[", group, "] is ", end, " after ",
                start);
    check.value(end <= groups.tokens, "offsets must not pass M = ", groups.tokens, ", but offsets[", group, "] is ",
                end);
    start = end;
  }
}

void check_size(const Check& check, const GemmProblem& p) {
  check.value(greater(greater(p.out.count, p.n()), p.k()) <= kLargestSize,
              "the result may have 2^30 rows and columns, and K may be 2^30, but they are ", p.out.count, ", ", p.n(),
              " and ", p.k());
  check.value(p.b.matrices <= kLargestSize, "there may be 2^30 batches or groups, but there are ", p.b.matrices);
}

}  // namespace falchion::detail
