#include "core/linear.hpp"

#include "core/inputs.hpp"
#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

/// Leading axes that all the tensors can merge become more rows of one matrix, which shares each tile of the weight.
void merge_batches(GemmProblem& p) {
  const GemmOperand& a = p.a;
  if (a.is_packed || a.swizzled || a.block.rows > 1) return;
  if (a.data.levels * a.scale.levels * a.global_scale.levels * p.out.levels > 1) return;
  p.a.rows *= p.a.matrices;
  p.a.matrices = 1;
}

/// The stride from one group's row to the next is 0 where they share one.
Rows bias_rows(const Check& check, const Projection& projection, const GemmOperand& weight, Argument first) {
  if (!projection.bias) return {};
  const Argument bias{projection.bias_name, *projection.bias};
  const bool by_group = projection.grouped && bias.tensor.shape.size() != 1;
  check.readable(bias, first);
  check.floating(bias);
  check.shape(bias, by_group ? Dims{weight.matrices, weight.rows} : Dims{weight.rows});
  Rows rows = rows_of(bias.tensor);
  if (rows.count == 1) rows.level[0].stride = 0;
  return rows;
}

/// All of a layer but its result.
struct Layer {
  Argument first;
  GemmProblem problem;
  Dims shape;  ///< of the result
  Inputs inputs;

  Layer(const Check& check, const AnyOperand& x, const AnyOperand& w, const LinearOptions& options, bool grouped)
      : first{"x", storage_of(x)} {
    if (std::holds_alternative<TensorSpan>(x)) check.floating(first);
    const CheckedOperand input = checked_operand(check, "x", x, KAxis::kLast, first);
    problem = checked_projection(check, {"w", w, "bias", options.bias, options.activation, grouped}, first);
    check.value(!grouped || input.shape.size() == 2, "x must have shape (M, K), but has ", input.shape);
    check.value(input.shape.back() == problem.b.columns, "x has K = ", input.shape.back(),
                " but w has K = ", problem.b.columns);
    set_tokens(check, problem, "x", input.operand);
    problem.precision = options.precision;
    problem.batch_invariant = options.batch_invariant;
    shape = with_width(input.shape, problem.out.width);
    inputs.add("x", x);
    inputs.add("w", w);
    inputs.add("bias", options.bias);
  }

  void write_to(const Check& check, const TensorSpan& out, const LinearOptions& options) {
    const Argument output{"out", out};
    check_dense_output(check, output, shape, first);
    inputs.check_apart(check, output);
    inputs.check_workspace(check, options.workspace, output);
    write_to(check, rows_of(out));
  }

  void write_to(const Check& check, const Rows& out) {
    problem.out = out;
    check_size(check, problem);
    merge_batches(problem);
  }
};

}  // namespace

Activation parse_activation(const Check& check, std::string_view name) {
  const auto names = std::span(kActivationNames).subspan(1);  // no activation is spelled as an absent one
  for (size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return Activation(i + 1);
  }
  std::string known;
  for (const char* each : names) known += concat(known.empty() ? "" : ", ", each);
  check.fail(Error::Kind::kValue, "activation must be one of ", known, ", but is '", name, "'");
}

GemmProblem checked_projection(const Check& check, const Projection& projection, Argument first) {
  const std::string_view name = projection.weight_name;
  const Activation activation = projection.activation;
  if (const auto* dense = std::get_if<TensorSpan>(&projection.weight)) {
    check.type(is_floating(dense->dtype), name, " must be a QuantizedTensor, or in the packed layout of pack(), or ",
               "float32, float16 or bfloat16, but is ", dense->dtype);
  }
  const auto [weight, shape] = checked_operand(check, name, projection.weight, KAxis::kLast, first);
  check.value(shape.size() == (projection.grouped ? 3 : 2), name, " must have shape ",
              projection.grouped ? "(G, N, K)" : "(N, K)", ", but has ", shape);
  check.value(size_t(activation) < std::size(kActivationNames), "activation number ", int(activation),
              " does not exist");
  check.value(!is_gated(activation) || weight.rows % 2 == 0, kActivationNames[int(activation)],
              " pairs each gate row with an up row, so it needs an even N, but ", name, " has N = ", weight.rows);
  return {.b = weight,
          .out = {.width = is_gated(activation) ? weight.rows / 2 : weight.rows},
          .bias = bias_rows(check, projection, weight, first),
          .accumulator = DType::kFloat32,
          .activation = activation};
}

GemmProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& out,
                           const LinearOptions& options) {
  const Check check("linear");
  Layer layer(check, x, w, options, false);
  layer.write_to(check, out, options);
  return std::move(layer.problem);
}

QuantizedLinearProblem linear_problem(const AnyOperand& x, const AnyOperand& w, const QuantizedTensor& out,
                                      const LinearOptions& options) {
  const Check check("linear");
  Layer layer(check, x, w, options, false);
  const TensorSpan& source = layer.first.tensor;
  const DType dtype = std::holds_alternative<TensorSpan>(x) ? source.dtype : DType::kBFloat16;
  check.value(out.shape() == layer.shape, "out must have logical shape ", layer.shape, ", but has ", out.shape());

  // The dense result has no place yet. With no address and no strides it overlaps nothing.
  TensorSpan dense{nullptr, dtype, layer.shape, layer.shape, source.device};
  for (int axis = 0; axis < dense.strides.size(); ++axis) dense.strides[axis] = 0;
  const QuantizedRows quantized = checked_result(check, out, {"x", dense}, options.rounding);
  const FormatInfo info = info_of(out.format);
  check.value(!info.is_integer(), info.name, " is a format for weights, so linear cannot write it");
  check.value(info.block_rows == 1, info.name, " shares a scale between rows, so linear cannot write it; ",
              "quantize the dense result");
  check.value(out.global_scale || !info.has_global_scale, info.name, " needs its global_scale to be given, because ",
              "linear cannot know the largest magnitude before it writes");
  layer.inputs.add("global_scale", out.global_scale);
  for (const Argument part : {Argument{"out's data", out.data}, Argument{"out's scale", out.scale}}) {
    layer.inputs.check_apart(check, part);
    layer.inputs.check_workspace(check, options.workspace, part);
  }

  // Laid out as a dense result would be, so that the product takes the same plan and gives the same bits.
  const Rows rows = rows_of(TensorSpan::contiguous(nullptr, dtype, layer.shape));
  layer.write_to(check, rows);
  return {std::move(layer.problem), {{rows, quantized, options.rounding}, false}};
}

GemmProblem grouped_linear_problem(const AnyOperand& x, const AnyOperand& w, const TensorSpan& offsets,
                                   const TensorSpan& out, const LinearOptions& options) {
  const Check check("grouped_linear");
  Layer layer(check, x, w, options, true);
  layer.problem.groups = checked_groups(check, offsets, layer.problem, layer.first);
  layer.inputs.add("offsets", offsets);
  layer.write_to(check, out, options);
  return std::move(layer.problem);
}

}  // namespace falchion::detail
