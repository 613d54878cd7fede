#include "core/moe.hpp"

#include "core/inputs.hpp"
#include "core/linear.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

constexpr Check kCheck("moe");

void check_choices(Argument ids, Argument weights, Argument x) {
  const Dims& shape = ids.tensor.shape;
  kCheck.readable(ids, x);
  kCheck.type(ids.tensor.dtype == DType::kInt32 || ids.tensor.dtype == DType::kInt64,
              "expert_ids must be int32 or int64, but is ", ids.tensor.dtype);
  kCheck.value(shape.size() >= 1 && with_width(shape, x.tensor.shape.back()) == x.tensor.shape,
               "expert_ids must have a row for each row of x, which has shape ", x.tensor.shape, ", but has shape ",
               shape);
  kCheck.readable(weights, x);
  kCheck.floating(weights);
  kCheck.shape(weights, shape);
}

/// Makes a projection a grouped product between rows of the workspace.
void complete(GemmProblem& p, int64_t slots, DType dtype) {
  set_tokens(kCheck, p, "x", {.data = padded_rows(slots, p.b.columns, dtype), .rows = slots, .columns = p.b.columns});
  // Padded as rows of `dtype` would be, so that a vector of those never spans two rows of a wider type.
  const int64_t width = p.out.width;
  p.out = padded_rows(slots, padded_pitch(width, dtype) / bytes_of(dtype), MoeParams::projected_type(dtype));
  p.out.width = width;
  check_size(kCheck, p);
  p.groups = GroupOffsets{.stride = 1, .groups = int(p.b.matrices), .tokens = int(slots)};
}

/// Gives each of a product's tokens a factor in the workspace. Rounding them to FP8 would need that place for its own.
void scale_tokens(GemmProblem& p) {
  p.a.global_scale = rows_of(TensorSpan::contiguous(nullptr, DType::kFloat32, {p.m(), 1}));
  if (p.precision == Precision::kFp8) p.precision = Precision::kExact;
}

}  // namespace

MoeProblem moe_problem(const MoeTensors& tensors, const MoeOptions& options) {
  const Argument x{"x", tensors.x};
  const Argument out{"out", tensors.out};
  const DType dtype = tensors.x.dtype;
  check_dense_input(kCheck, x);
  GemmProblem gate_up = checked_projection(
      kCheck, {"gate_up", tensors.gate_up, "gate_up_bias", options.gate_up_bias, options.activation, true}, x);
  GemmProblem down =
      checked_projection(kCheck, {"down", tensors.down, "down_bias", options.down_bias, Activation::kNone, true}, x);
  kCheck.value(tensors.x.shape.back() == gate_up.b.columns, "x has K = ", tensors.x.shape.back(),
               " but gate_up has K = ", gate_up.b.columns);
  kCheck.value(gate_up.b.matrices == down.b.matrices, "gate_up has ", gate_up.b.matrices, " experts but down has ",
               down.b.matrices);
  kCheck.value(gate_up.out.width == down.b.columns, "gate_up and the activation give ", gate_up.out.width,
               " columns but down has K = ", down.b.columns);
  kCheck.value(options.swiglu_limit > 0, "swiglu_limit must be positive, but is ", options.swiglu_limit);
  check_choices({"expert_ids", tensors.expert_ids}, {"expert_weights", tensors.expert_weights}, x);
  check_dense_output(kCheck, out, with_width(tensors.x.shape, down.n()), x);
  kCheck.type(tensors.out.dtype == dtype, "out is ", tensors.out.dtype, " but x is ", dtype);

  Inputs inputs;
  inputs.add("x", tensors.x);
  inputs.add("gate_up", tensors.gate_up);
  inputs.add("down", tensors.down);
  inputs.add("expert_ids", tensors.expert_ids);
  inputs.add("expert_weights", tensors.expert_weights);
  inputs.add("gate_up_bias", options.gate_up_bias);
  inputs.add("down_bias", options.down_bias);
  inputs.check_apart(kCheck, out);
  inputs.check_workspace(kCheck, options.workspace, out);

  const int64_t slots = tensors.expert_ids.shape.product();
  for (GemmProblem* product : {&gate_up, &down}) {
    complete(*product, slots, dtype);
    product->precision = options.precision;
    product->batch_invariant = options.batch_invariant;
  }
  gate_up.swiglu_limit = options.swiglu_limit;
  gate_up.token_copies = int(greater(tensors.expert_ids.shape.back(), 1));
  if (options.weights_on_input) scale_tokens(gate_up);
  std::optional<RescaleParams> rescale;
  if (gate_up.out.dtype != dtype && gate_up.b.matrices > 0) {
    rescale.emplace();
    scale_tokens(down);
  }
  return {{.x = rows_of(tensors.x),
           .ids = rows_of(tensors.expert_ids),
           .weights = rows_of(tensors.expert_weights),
           .out = rows_of(tensors.out),
           .gathered = gate_up.a.data,
           .projected = down.out,
           .experts = int(down.b.matrices),
           .top_k = int(tensors.expert_ids.shape.back()),
           .slots = int(slots),
           .weights_on_input = options.weights_on_input},
          gate_up,
          rescale,
          down};
}

UngroupedRows ungrouped_rows(const Check& check, const TensorSpan& offsets, const TensorSpan& out) {
  const Argument output{"out", out};
  check.value(out.shape.size() == 2, "out must have shape (M, N), but has ", out.shape);
  check_dense_output(check, output, out.shape, output);
  const GemmProblem product{
      .a = {.rows = out.shape[0]}, .b = {.matrices = offsets.shape.product()}, .out = rows_of(out)};
  check_size(check, product);
  const GroupOffsets groups = checked_groups(check, offsets, product, output);
  check.disjoint(output, {"offsets", offsets});
  return {groups, product.out};
}

}  // namespace falchion::detail
