// The public operations: check the arguments, then hand the problem to the back end of their device.
#include "falchion/operations.hpp"

#include "api/linear.hpp"
#include "core/quantized.hpp"
#include "cpu/operators.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion {
namespace {

template <class Problem>
void run(const Problem& problem, Device device, Stream stream, void (*on_cpu)(const Problem&),
         void (*on_gpu)(const detail::cuda::Queue&, const Problem&)) {
  if (device.kind == Device::Kind::kCpu) return on_cpu(problem);
  on_gpu(detail::cuda::Queue(device.index, stream), problem);
}

}  // namespace

void rms_norm(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options, Stream stream) {
  run(detail::rms_norm_problem(x, out, options), x.device, stream, detail::cpu::rms_norm, detail::cuda::rms_norm);
}

void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options, Stream stream) {
  run(detail::quantize_problem(x, out, options), x.device, stream, detail::cpu::quantize, detail::cuda::quantize);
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

int64_t linear_workspace_bytes(const TensorSpan& x, const Weight& w, const TensorSpan& out,
                               const LinearOptions& options) {
  return detail::LinearCall(x, w, out, options).workspace_bytes();
}

void linear(const TensorSpan& x, const Weight& w, const TensorSpan& out, const LinearOptions& options, Stream stream) {
  detail::LinearCall(x, w, out, options).run(stream);
}

}  // namespace falchion
