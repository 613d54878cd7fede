// Between the ecosystem's layout and the packed one.
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/plain.hpp"

namespace falchion::detail::cuda {
namespace {

KernelSource mover_source(std::string_view function, Format format, int threads) {
  return {.name = concat("falchion_", function, '_', info_of(format).name),
          .header = "quantize/pack.cuh",
          .function = concat("quantize::", function, '<', literal(format), '>'),
          .params = "PackParams",
          .threads = threads,
          .resident = is_integer_format(format) ? 1 : 2};
}

KernelSource unpack_kernel(const Format& format) { return mover_source("unpack", format, kPlainThreads); }

KernelSource pack_scales_kernel(const Format& format) {
  KernelSource source = mover_source("pack_scales", format, kPlainThreads);
  source.params = "QuantizedCopy";
  return source;
}

}  // namespace

KernelSource pack_kernel(const Format& format) { return mover_source("pack", format, kPackThreads); }

void pack(const Queue& queue, const PackParams& params) {
  const Grid grid{params.row_pairs() / kPackPairs};
  if (grid.ctas > 0) kernel_for(queue, params.layout.format, pack_kernel).launch(queue, grid, params);
}

void unpack(const Queue& queue, const PackParams& params) {
  queue.clear(params.plain.scale.data, params.plain.bytes_to_clear());
  launch_items(queue, unpack_kernel, params.layout.format, params.row_pairs() * 4 * params.steps_to_unpack(), params);
}

void copy_quantized(const Queue& queue, const QuantizedCopy& params) {
  const QuantizedRows& to = params.to;
  queue.clear(to.data.data, params.codes_to_clear);
  queue.clear(to.scale.data, to.bytes_to_clear());
  copy(queue, {params.from.data, to.data});
  launch_items(queue, pack_scales_kernel, to.format, params.bands() * to.blocks, params);
}

std::vector<KernelSource> copy_quantized_kernels(const QuantizedCopy& params) {
  return {copy_kernel(params.to.data.dtype), pack_scales_kernel(params.to.format)};
}

std::vector<KernelSource> pack_catalog() {
  // Integer formats differ only in their constants.
  std::vector sources = {pack_kernel(Format::kInt4Block1x32), unpack_kernel(Format::kInt8Row)};
  for (const Format format : kFloatFormats) {
    sources.push_back(has_packed_layout(format) ? pack_kernel(format) : pack_scales_kernel(format));
    if (has_packed_layout(format)) sources.push_back(unpack_kernel(format));
  }
  return sources;
}

}  // namespace falchion::detail::cuda
