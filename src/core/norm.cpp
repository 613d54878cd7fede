#include "core/norm.hpp"

#include <cmath>
#include <vector>

#include "core/problems.hpp"
#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

void check_like(const Check& check, Argument argument, Argument model) {
  check.readable(argument, model);
  check.floating(argument);
  check.shape(argument, model.tensor.shape);
}

void check_same_type(const Check& check, Argument argument, Argument model) {
  check.type(argument.tensor.dtype == model.tensor.dtype, argument.name, " is ", argument.tensor.dtype, " but ",
             model.name, " is ", model.tensor.dtype);
}

/// Each element is read before it is written, so a result may take an input's very place.
void check_in_place_or_apart(const Check& check, Argument written, Argument input) {
  if (!is_same_view(written.tensor, input.tensor)) check.disjoint(written, input);
}

void check_numbers(const Check& check, const RmsNormOptions& options) {
  check.value(options.eps >= 0 && std::isfinite(options.eps), "eps must be finite and not negative, but is ",
              options.eps);
  check.value(std::isfinite(options.weight_offset), "weight_offset must be finite, but is ", options.weight_offset);
}

void check_quantized_result(const Check& check, const NormTensors& tensors, const RmsNormOptions& options,
                            NormParams& params) {
  const QuantizedTensor& out = *tensors.quantized;
  const FormatInfo info = info_of(out.format);
  check.value(!info.is_integer(), info.name, " is a format for weights, so a norm cannot write it");
  params.quantized = checked_result(check, out, {"x", tensors.x}, options.rounding);
  check.value(info.block_rows == 1, info.name, " shares a scale between rows, so a norm cannot write it in one pass; ",
              "quantize the norm's result");
  check.value(out.global_scale || !info.has_global_scale, info.name, " needs its global_scale to be given, because a ",
              "norm cannot know the largest magnitude before it writes");
  if (options.weight) check_writable(check, out, {"weight", *options.weight});
  if (tensors.residual) {
    check_writable(check, out, {"residual", *tensors.residual});
    check_disjoint(check, {"total", *tensors.total}, out);
  }
  params.quantizes = true;
  params.rounding = options.rounding;
}

}  // namespace

NormParams norm_problem(const NormTensors& tensors, const RmsNormOptions& options) {
  const Check check = tensors.check();
  const Argument x{"x", tensors.x};
  check_dense_input(check, x);
  check_numbers(check, options);
  NormParams params{.x = rows_of(tensors.x),
                    .weight = per_column(check, "weight", options.weight, x, x),
                    .eps = options.eps,
                    .weight_offset = options.weight_offset};

  const auto check_result = [&](Argument result, Argument of_type) {
    check_dense_output(check, result, tensors.x.shape, x);
    check_same_type(check, result, of_type);
    check_in_place_or_apart(check, result, x);
    if (tensors.residual) check_in_place_or_apart(check, result, {"residual", *tensors.residual});
    if (options.weight) check.disjoint(result, {"weight", *options.weight});
    return rows_of(result.tensor);
  };
  if (tensors.residual) {
    const Argument residual{"residual", *tensors.residual};
    check_like(check, residual, x);
    params.adds = true;
    params.residual = rows_of(residual.tensor);
    params.total = check_result({"total", *tensors.total}, residual);
    if (tensors.out) check.disjoint({"out", *tensors.out}, {"total", *tensors.total});
  }
  if (tensors.out) params.out = check_result({"out", *tensors.out}, x);
  if (tensors.quantized) check_quantized_result(check, tensors, options, params);
  return params;
}

NormBackwardParams norm_backward_problem(const Check& check, Argument input, const TensorSpan& d_out,
                                         const std::optional<TensorSpan>& d_total, const NormGradients& gradients,
                                         const RmsNormOptions& options) {
  check_dense_input(check, input);
  check_numbers(check, options);
  NormBackwardParams params{.total = rows_of(input.tensor),
                            .weight = per_column(check, "weight", options.weight, input, input),
                            .eps = options.eps,
                            .weight_offset = options.weight_offset};

  std::vector<Argument> taken = {input};
  if (options.weight) taken.push_back({"weight", *options.weight});
  const auto take = [&](Argument argument, Argument of_type) {
    check_like(check, argument, input);
    check_same_type(check, argument, of_type);
    taken.push_back(argument);
    return rows_of(argument.tensor);
  };
  const auto check_written = [&](Argument argument) {
    check.writable(argument, input);
    for (const Argument& other : taken) check.disjoint(argument, other);
    return argument;
  };

  const Argument incoming{"d_out", d_out};
  params.d_out = take(incoming, incoming);
  if (d_total) params.d_total = take({"d_total", *d_total}, input);
  params.d_x = take(check_written({"the gradient of x", gradients.x}), incoming);
  if (gradients.residual)
    params.d_residual = take(check_written({"the residual's gradient", *gradients.residual}), input);
  if (gradients.weight) {
    check.value(options.weight.has_value(), "the weight's gradient was asked for, but there is no weight");
    params.d_weight = per_column(check, "the weight's gradient", gradients.weight, input, input);
    taken.push_back(check_written({"the weight's gradient", *gradients.weight}));
  }
  if (gradients.workspace) check.contiguous(check_written({"workspace", *gradients.workspace}));
  return params;
}

}  // namespace falchion::detail
