// The public operations: check the arguments, then hand the problem to the best operator on their device.
#include "falchion/operations.hpp"

#include "api/layers.hpp"
#include "api/registry.hpp"
#include "core/process.hpp"
#include "core/quantized.hpp"
#include "cpu/operators.hpp"

namespace falchion {
namespace {

template <class Problem>
void run_best(const detail::Check& check, const Problem& problem, Device device, Stream stream) {
  detail::Launcher(check, device, stream).plan(problem)->run();
}

detail::AnyOperand any(const Operand& operand) {
  return std::visit([](const auto& held) { return detail::AnyOperand(held); }, operand);
}

detail::LayerCall layer(std::string_view operation, Device device) { return {detail::Check(operation), device}; }

/// For the operations that the Operator API does not offer.
template <class Problem>
void run(const Problem& problem, Device device, Stream stream, void (*on_cpu)(const Problem&),
         void (*on_gpu)(const detail::cuda::Queue&, const Problem&)) {
  if (device.kind == Device::Kind::kCpu) return on_cpu(problem);
  on_gpu(detail::cuda::Queue(device.index, stream), problem);
}

void run(const detail::PackProblem& problem, Device device, Stream stream, void (*on_cpu)(const detail::PackParams&),
         void (*on_gpu)(const detail::cuda::Queue&, const detail::PackParams&)) {
  const auto* const copy = std::get_if<detail::QuantizedCopy>(&problem);
  if (copy) return run(*copy, device, stream, detail::cpu::copy_quantized, detail::cuda::copy_quantized);
  run(std::get<detail::PackParams>(problem), device, stream, on_cpu, on_gpu);
}

void check_order_on_cpu(const PackOptions& options) {
  if (options.columns && options.columns->device.kind == Device::Kind::kCpu) {
    detail::check_permutations(detail::Check("pack"), *options.columns);
  }
}

void run_norm(const detail::NormTensors& tensors, const RmsNormOptions& options, Stream stream) {
  run_best(tensors.check(), detail::norm_problem(tensors, options), tensors.x.device, stream);
}

void run_backward(const detail::Check& check, detail::Argument input, const TensorSpan& d_out,
                  const std::optional<TensorSpan>& d_total, const NormGradients& gradients,
                  const RmsNormOptions& options, Stream stream) {
  const auto params = detail::norm_backward_problem(check, input, d_out, d_total, gradients, options);
  const Device device = input.tensor.device;
  if (device.kind == Device::Kind::kCpu) return detail::cpu::rms_norm_backward(params);
  if (gradients.weight)
    detail::check_workspace_size(check, gradients.workspace, rms_norm_backward_workspace_bytes(input.tensor));
  detail::cuda::rms_norm_backward(detail::cuda::Queue(device.index, stream), params,
                                  gradients.workspace ? gradients.workspace->data : nullptr);
}

}  // namespace

void rms_norm(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_norm({x, &out, nullptr}, options, stream);
}

void rms_norm(const TensorSpan& x, const QuantizedTensor& out, const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_norm({x, nullptr, &out}, options, stream);
}

void add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const TensorSpan& out, const TensorSpan& total,
                  const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_norm({x, &out, nullptr, &residual, &total}, options, stream);
}

void add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const QuantizedTensor& out, const TensorSpan& total,
                  const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_norm({x, nullptr, &out, &residual, &total}, options, stream);
}

void rms_norm_backward(const TensorSpan& x, const TensorSpan& d_out, const NormGradients& gradients,
                       const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_backward(detail::Check("rms_norm_backward"), {"x", x}, d_out, std::nullopt, gradients, options, stream);
}

void add_rms_norm_backward(const TensorSpan& total, const TensorSpan& d_out, const std::optional<TensorSpan>& d_total,
                           const NormGradients& gradients, const RmsNormOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_backward(detail::Check("add_rms_norm_backward"), {"total", total}, d_out, d_total, gradients, options, stream);
}

void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  run_best(detail::Check("quantize"), detail::quantize_problem(x, out, options), x.device, stream);
}

void dequantize(const QuantizedTensor& q, const TensorSpan& out, Stream stream) {
  const detail::DefaultFloatMode mode;
  run(detail::dequantize_problem(q, out), out.device, stream, detail::cpu::dequantize, detail::cuda::dequantize);
}

PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, Stream stream) {
  return pack(q, buffer, PackOptions{}, stream);
}

PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, const PackOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  const detail::Check check("pack");
  detail::checked_rows(check, q, {"data", q.data});
  const int version = detail::version_of(detail::packed_layout(check, q, options.columns.has_value()));
  const PackedWeight packed{buffer, q.shape(), q.format, q.global_scale, version};
  const detail::PackProblem problem = detail::pack_problem(q, packed, options);
  check_order_on_cpu(options);
  run(problem, buffer.device, stream, detail::cpu::pack, detail::cuda::pack);
  return packed;
}

void pack(const QuantizedTensor& q, const PackedWeight& out, int64_t expert, Stream stream) {
  pack(q, out, expert, PackOptions{}, stream);
}

void pack(const QuantizedTensor& q, const PackedWeight& out, int64_t expert, const PackOptions& options,
          Stream stream) {
  const detail::DefaultFloatMode mode;
  const auto [matrix, global_scale] = detail::pack_expert_problem(q, out, expert, options);
  check_order_on_cpu(options);
  run(matrix, out.buffer.device, stream, detail::cpu::pack, detail::cuda::pack);
  if (global_scale) run(*global_scale, out.buffer.device, stream, detail::cpu::copy, detail::cuda::copy);
}

void unpack(const PackedWeight& w, const QuantizedTensor& out, Stream stream) {
  const detail::DefaultFloatMode mode;
  run(detail::unpack_problem(w, out), w.buffer.device, stream, detail::cpu::unpack, detail::cuda::unpack);
}

void linear(const Operand& x, const Operand& w, const TensorSpan& out, const LinearOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  layer("linear", out.device).run(detail::linear_problem(any(x), any(w), out, options), options.workspace, stream);
}

void linear(const Operand& x, const Operand& w, const QuantizedTensor& out, const LinearOptions& options,
            Stream stream) {
  const detail::DefaultFloatMode mode;
  layer("linear", out.data.device).run(detail::linear_problem(any(x), any(w), out, options), options.workspace, stream);
}

void grouped_linear(const Operand& x, const Operand& w, const TensorSpan& offsets, const TensorSpan& out,
                    const LinearOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  const auto problem = detail::grouped_linear_problem(any(x), any(w), offsets, out, options);
  layer("grouped_linear", out.device).run(problem, options.workspace, stream);
}

void moe(const TensorSpan& x, const Operand& gate_up, const Operand& down, const TensorSpan& expert_ids,
         const TensorSpan& expert_weights, const TensorSpan& out, const MoeOptions& options, Stream stream) {
  const detail::DefaultFloatMode mode;
  const auto problem = detail::moe_problem({x, any(gate_up), any(down), expert_ids, expert_weights, out}, options);
  layer("moe", x.device).run(problem, options.workspace, stream);
}

}  // namespace falchion
