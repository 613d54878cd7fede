// The operators that change a tensor's representation. Their kernels all loop over a flat list of items.
#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

/// A device function of kernels/quantize/, with what it is compiled for.
template <class Config>
struct Call {
  std::string_view function;
  Config config;

  bool operator==(const Call&) const = default;
};

KernelSource quantize_source(const Call<QuantizeConfig>& call) {
  const QuantizeConfig& c = call.config;
  return {.name = concat("falchion_", call.function, '_', info_of(c.format).name, '_', c.dense,
                         c.aligned ? "" : "_strided"),
          .header = "quantize/quantize.cuh",
          .function = concat("quantize::", call.function, "<QuantizeConfig{.format = ", literal(c.format),
                             ", .dense = ", literal(c.dense), ", .aligned = ", literal(c.aligned), "}>"),
          .params = "QuantizeParams",
          .threads = kPlainThreads};
}

KernelSource pack_source(const Call<Format>& call) {
  return {.name = concat("falchion_", call.function, '_', info_of(call.config).name),
          .header = "quantize/pack.cuh",
          .function = concat("quantize::", call.function, '<', literal(call.config), '>'),
          .params = "PackParams",
          .threads = kPlainThreads};
}

KernelSource copy_source(const DType& dtype) {
  return {.name = concat("falchion_copy_", dtype),
          .header = "copy.cuh",
          .function = concat("copy<", literal(dtype), ">"),
          .params = "CopyParams",
          .threads = kPlainThreads};
}

/// A thread for each item, up to `most_ctas`.
template <class Config, class Params>
void launch(const Queue& queue, KernelSource (*source)(const Config&), const Like<Config>& config, int64_t items,
            const Params& params, int64_t most_ctas = 1 << 24) {
  if (items == 0) return;
  kernel_for(queue, config, source).launch(queue, {lesser(ceil_div(items, kPlainThreads), most_ctas)}, params);
}

QuantizeConfig config_for(const QuantizeParams& params) {
  const QuantizedRows& q = params.quantized;
  const bool aligned =
      has_aligned_rows(params.dense, 16) && has_aligned_rows(q.data, lesser(info_of(q.format).block_bytes(), 16));
  return {q.format, params.dense.dtype, aligned};
}

int64_t blocks_in(const QuantizeParams& params) { return params.dense.count * params.quantized.blocks; }

class Quantize final : public Family<QuantizeProblem> {
 public:
  Quantize() : Family({.name = "cuda_quantize"}) {}

  [[nodiscard]] std::vector<KernelSource> kernels(const QuantizeProblem& problem, int /*tile*/,
                                                  int /*sm*/) const override {
    const QuantizeConfig config = config_for(problem.params);
    if (!problem.find_global_scale) return {quantize_source({"quantize", config})};
    return {quantize_source({"find_peak", config}), quantize_source({"peak_to_global_scale", config}),
            quantize_source({"quantize", config})};
  }

  void run(const Queue& queue, const QuantizeProblem& problem, int /*tile*/, void* /*workspace*/) const override {
    const QuantizeParams& params = problem.params;
    const QuantizeConfig config = config_for(params);
    queue.clear(params.quantized.scale.data, params.quantized.bytes_to_clear());
    if (problem.find_global_scale) {
      const int few_ctas = 8 * queue.gpu().multiprocessors;  // each ends with an atomic on one address
      queue.clear(params.quantized.global_scale.data, sizeof(float));
      launch(queue, quantize_source, {"find_peak", config}, blocks_in(params), params, few_ctas);
      launch(queue, quantize_source, {"peak_to_global_scale", config}, 1, params);
    }
    launch(queue, quantize_source, {"quantize", config}, blocks_in(params), params);
  }
};

}  // namespace

const Family<QuantizeProblem>& quantize_family() {
  static const Quantize family;
  return family;
}

KernelSource pack_kernel(Format format) { return pack_source({"pack", format}); }

KernelSource copy_kernel(DType dtype) { return copy_source(dtype); }

void dequantize(const Queue& queue, const QuantizeParams& params) {
  launch(queue, quantize_source, {"dequantize", config_for(params)}, blocks_in(params), params);
}

void pack(const Queue& queue, const PackParams& params) {
  const int64_t items = params.units() * kGroupLanes + params.padded_rows() * 32;
  launch(queue, pack_source, {"pack", params.layout.format}, items, params);
}

void unpack(const Queue& queue, const PackParams& params) {
  queue.clear(params.plain.scale.data, params.plain.bytes_to_clear());
  launch(queue, pack_source, {"unpack", params.layout.format}, params.units() * kGroupLanes, params);
}

void copy(const Queue& queue, const CopyParams& params) {
  launch(queue, copy_source, params.to.dtype, params.to.count * params.to.width, params);
}

std::vector<KernelSource> quantize_catalog() {
  std::vector<KernelSource> sources = {copy_source(DType::kBFloat16), copy_source(DType::kFloat32)};
  for (const Format format : kFormats) {
    sources.push_back(pack_source({"pack", format}));
    sources.push_back(pack_source({"unpack", format}));
    for (const QuantizeConfig config : {QuantizeConfig{format, DType::kBFloat16, true},
                                        {format, DType::kFloat16, false},
                                        {format, DType::kFloat32, true}}) {
      sources.push_back(quantize_source({"quantize", config}));
      sources.push_back(quantize_source({"dequantize", config}));
      if (!info_of(format).has_global_scale) continue;
      sources.push_back(quantize_source({"find_peak", config}));
      sources.push_back(quantize_source({"peak_to_global_scale", config}));
    }
  }
  return sources;
}

}  // namespace falchion::detail::cuda
