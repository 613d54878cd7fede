// The public operations: check the arguments, then hand the problem to the best operator on their device.
#include "falchion/operations.hpp"

#include "api/registry.hpp"
#include "core/quantized.hpp"
#include "cpu/operators.hpp"

namespace falchion {
namespace {

template <class Problem>
void run_best(std::string_view operation, const Problem& problem, Device device, Stream stream,
              const std::optional<TensorSpan>& workspace = std::nullopt) {
  const detail::Dispatch dispatch(detail::Check(operation), problem, device);
  dispatch.run(dispatch.best(), workspace, stream);
}

detail::GemmProblem linear_problem(const Operand& x, const Operand& w, const TensorSpan& out,
                                   const LinearOptions& options) {
  const auto any = [](const auto& operand) { return detail::AnyOperand(operand); };
  return detail::linear_problem(std::visit(any, x), std::visit(any, w), out, options);
}

/// For the operations that the Operator API does not offer.
template <class Problem>
void run(const Problem& problem, Device device, Stream stream, void (*on_cpu)(const Problem&),
         void (*on_gpu)(const detail::cuda::Queue&, const Problem&)) {
  if (device.kind == Device::Kind::kCpu) return on_cpu(problem);
  on_gpu(detail::cuda::Queue(device.index, stream), problem);
}

}  // namespace

void rms_norm(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options, Stream stream) {
  run_best("rms_norm", detail::rms_norm_problem(x, out, options), x.device, stream);
}

void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options, Stream stream) {
  run_best("quantize", detail::quantize_problem(x, out, options), x.device, stream);
}

void dequantize(const QuantizedTensor& q, const TensorSpan& out, Stream stream) {
  run(detail::dequantize_problem(q, out), out.device, stream, detail::cpu::dequantize, detail::cuda::dequantize);
}

PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, Stream stream) {
  const PackedWeight packed{buffer, q.shape(), q.format, q.global_scale, detail::kPackedLayoutVersion};
  run(detail::pack_problem(q, packed), buffer.device, stream, detail::cpu::pack, detail::cuda::pack);
  return packed;
}

void unpack(const PackedWeight& w, const QuantizedTensor& out, Stream stream) {
  run(detail::unpack_problem(w, out), w.buffer.device, stream, detail::cpu::unpack, detail::cuda::unpack);
}

int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& out,
                               const LinearOptions& options) {
  const detail::GemmProblem problem = linear_problem(x, w, out, options);
  const detail::Dispatch dispatch(detail::Check("linear"), problem, out.device);
  return dispatch.workspace_bytes(dispatch.best());
}

void linear(const Operand& x, const Operand& w, const TensorSpan& out, const LinearOptions& options, Stream stream) {
  run_best("linear", linear_problem(x, w, out, options), out.device, stream, options.workspace);
}

}  // namespace falchion
