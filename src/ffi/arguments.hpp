// Each operation's arguments, read in the order in which Python passes them.
#pragma once

#include "core/gemm.hpp"
#include "core/linear.hpp"
#include "core/moe.hpp"
#include "core/norm.hpp"
#include "core/problems.hpp"
#include "core/quantized.hpp"
#include "ffi/call.hpp"

namespace falchion::detail::ffi {

using Workspace = std::optional<TensorSpan>;

/// x, the options, the residual, the total, and `out` as an operand. The rounding follows one that is quantized.
struct NormArguments {
  static constexpr std::string_view kOperation = "rms_norm";

  TensorSpan x;
  RmsNormOptions options;
  std::optional<TensorSpan> residual;
  std::optional<TensorSpan> total;
  std::optional<TensorSpan> out;
  std::optional<QuantizedTensor> quantized;

  explicit NormArguments(Call& call);

  [[nodiscard]] Device device() const { return x.device; }
  [[nodiscard]] NormParams problem(const Workspace& /*unused*/) const {
    const auto address = [](const auto& optional) { return optional ? &*optional : nullptr; };
    return norm_problem({x, address(out), address(quantized), address(residual), address(total)}, options);
  }
};

/// weight, eps, weight_offset
RmsNormOptions read_norm_options(Call& call);

struct QuantizeArguments {
  static constexpr std::string_view kOperation = "quantize";

  TensorSpan x;
  QuantizedTensor out;
  QuantizeOptions options;

  explicit QuantizeArguments(Call& call)
      : x(call.tensor("x")),
        out(as_quantized(call.check(), "out", call.operand("out"))),
        options{parse_rounding(call.check(), call.text("rounding")), call.flag("global_scale_given")} {}

  [[nodiscard]] Device device() const { return x.device; }
  [[nodiscard]] QuantizeProblem problem(const Workspace& /*unused*/) const { return quantize_problem(x, out, options); }
};

Activation read_activation(Call& call);

/// The bias, and then, unless all four are left out: activation, precision, batch_invariant, workspace.
LinearOptions read_linear_options(Call& call);

/// The offsets or None, x, w, out, and the options.
struct LinearArguments {
  GemmProblem problem;
  Device device;
  Workspace workspace;

  explicit LinearArguments(Call& call);
};

/// x, gate_up, down, the ids, their weights, out, the activation, the two biases, MoeOptions' other fields, and last
/// the workspace.
struct MoeArguments {
  MoeProblem problem;
  Device device;
  Workspace workspace;

  explicit MoeArguments(Call& call);
};

/// The nodes or None, the operands' names, and then each operand.
std::optional<EpilogueSource> read_epilogue(Call& call);

struct GemmArguments {
  static constexpr std::string_view kOperation = "gemm";

  AnyOperand a;
  AnyOperand b;
  TensorSpan out;
  DType accumulator;
  Precision precision;
  std::optional<EpilogueSource> epilogue;

  explicit GemmArguments(Call& call)
      : a(call.operand("A")),
        b(call.operand("B")),
        out(call.tensor("out")),
        accumulator(call.dtype("accumulator_type")),
        precision(parse_precision(call.check(), call.text("precision"))),
        epilogue(read_epilogue(call)) {}

  [[nodiscard]] Device device() const { return out.device; }
  [[nodiscard]] GemmOptions options(const Workspace& workspace) const {
    return {accumulator, precision, epilogue ? &*epilogue : nullptr, workspace};
  }
  [[nodiscard]] GemmProblem problem(const Workspace& workspace) const {
    return gemm_problem(a, b, out, options(workspace));
  }
};

struct GroupedGemmArguments {
  static constexpr std::string_view kOperation = "grouped_gemm";

  TensorSpan offsets;
  GemmArguments product;

  explicit GroupedGemmArguments(Call& call) : offsets(call.indices("offsets")), product(call) {}

  [[nodiscard]] Device device() const { return product.device(); }
  [[nodiscard]] GemmProblem problem(const Workspace& workspace) const {
    return grouped_gemm_problem(product.a, product.b, product.out, offsets, product.options(workspace));
  }
};

}  // namespace falchion::detail::ffi
