// The operators that only move bytes.
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

KernelSource mover_source(std::string_view function, Format format, int threads) {
  return {.name = concat("falchion_", function, '_', info_of(format).name),
          .header = "quantize/pack.cuh",
          .function = concat("quantize::", function, '<', literal(format), '>'),
          .params = "PackParams",
          .threads = threads,
          .resident = 2};
}

KernelSource unpack_kernel(const Format& format) { return mover_source("unpack", format, kPlainThreads); }

template <class Config, class Params>
void launch(const Queue& queue, KernelSource (*source)(const Config&), const Config& config, int64_t items,
            const Params& params) {
  constexpr int64_t kMostCtas = 1 << 24;
  if (items == 0) return;
  kernel_for(queue, config, source).launch(queue, {lesser(ceil_div(items, kPlainThreads), kMostCtas)}, params);
}

}  // namespace

KernelSource pack_kernel(const Format& format) { return mover_source("pack", format, kPackThreads); }

KernelSource copy_kernel(const DType& dtype) {
  return {.name = concat("falchion_copy_", dtype),
          .header = "copy.cuh",
          .function = concat("copy<", literal(dtype), ">"),
          .params = "CopyParams",
          .threads = kPlainThreads};
}

void pack(const Queue& queue, const PackParams& params) {
  const Grid grid{params.row_pairs() / kPackPairs};
  if (grid.ctas > 0) kernel_for(queue, params.layout.format, pack_kernel).launch(queue, grid, params);
}

void unpack(const Queue& queue, const PackParams& params) {
  queue.clear(params.plain.scale.data, params.plain.bytes_to_clear());
  launch(queue, unpack_kernel, params.layout.format, params.row_pairs() * 4 * params.layout.steps(), params);
}

void copy(const Queue& queue, const CopyParams& params) {
  launch(queue, copy_kernel, params.to.dtype, params.to.count * params.to.width, params);
}

std::vector<KernelSource> pack_catalog() {
  std::vector<KernelSource> sources = {copy_kernel(DType::kBFloat16), copy_kernel(DType::kFloat32)};
  for (const Format format : kPackedFormats) {
    sources.push_back(pack_kernel(format));
    sources.push_back(unpack_kernel(format));
  }
  return sources;
}

}  // namespace falchion::detail::cuda
