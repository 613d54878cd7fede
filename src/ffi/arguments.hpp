// Each operation's arguments, read in the order in which Python passes them.
#pragma once

#include "core/gemm.hpp"
#include "core/problems.hpp"
#include "core/quantized.hpp"
#include "ffi/call.hpp"

namespace falchion::detail::ffi {

using Workspace = std::optional<TensorSpan>;

struct NormArguments {
  static constexpr std::string_view kOperation = "rms_norm";

  TensorSpan x;
  TensorSpan out;
  RmsNormOptions options;

  explicit NormArguments(Call& call)
      : x(call.tensor("x")),
        out(call.tensor("out")),
        options{call.optional_tensor("weight"), call.number("eps"), call.number("weight_offset")} {}

  [[nodiscard]] Device device() const { return x.device; }
  [[nodiscard]] NormParams problem(const Workspace& /*unused*/) const { return rms_norm_problem(x, out, options); }
};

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

/// The nodes or None, the operands' names, and then each operand.
std::optional<EpilogueSource> read_epilogue(Call& call);

struct GemmArguments {
  static constexpr std::string_view kOperation = "gemm";

  AnyOperand a;
  AnyOperand b;
  TensorSpan out;
  DType accumulator;
  std::optional<EpilogueSource> epilogue;

  explicit GemmArguments(Call& call)
      : a(call.operand("A")),
        b(call.operand("B")),
        out(call.tensor("out")),
        accumulator(call.dtype("accumulator_type")),
        epilogue(read_epilogue(call)) {}

  [[nodiscard]] Device device() const { return out.device; }
  [[nodiscard]] GemmProblem problem(const Workspace& workspace) const {
    return gemm_problem(a, b, out, accumulator, epilogue ? &*epilogue : nullptr, workspace);
  }
};

}  // namespace falchion::detail::ffi
