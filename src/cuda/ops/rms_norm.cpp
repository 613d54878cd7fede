#include <bit>
#include <cstdlib>

#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

constexpr int kChunkBytes = 16;

KernelSource norm_source(const NormConfig& c) {
  return {.name = concat("falchion_rms_norm_", c.dtype, c.has_weight ? concat("_by_", c.weight_dtype) : "", "_t",
                         c.threads, "x", c.chunks, c.cluster > 1 ? concat("_cluster", c.cluster) : "",
                         c.streaming ? "_streaming" : "", c.aligned ? "" : "_strided"),
          .header = "norm/rms_norm.cuh",
          .function = concat("norm::rms_norm<NormConfig{.dtype = ", literal(c.dtype),
                             ", .weight_dtype = ", literal(c.weight_dtype), ", .has_weight = ", literal(c.has_weight),
                             ", .aligned = ", literal(c.aligned), ", .streaming = ", literal(c.streaming),
                             ", .threads = ", c.threads, ", .chunks = ", c.chunks, ", .rows = ", c.rows,
                             ", .cluster = ", c.cluster, "}>"),
          .params = "NormParams",
          .threads = c.threads * c.rows};
}

/// Fills in how a row is spread over threads. The batch has no say, so that it cannot change a row's bits.
NormConfig spread(NormConfig config, int64_t width, bool clusters) {
  constexpr int kUsualChunks = 4;  // enough loads in flight, at full occupancy
  constexpr int kMostChunks = 8;
  constexpr int kMostThreads = 512;
  constexpr int kSmallestCta = 128;
  const int most_ctas = clusters ? 8 : 1;

  const int64_t chunks = ceil_div(width * bytes_of(config.dtype), kChunkBytes);
  const auto threads = uint64_t(ceil_div(chunks, kUsualChunks));
  config.cluster = int(lesser(std::bit_ceil(ceil_div(threads, kMostThreads)), most_ctas));
  const uint64_t per_cta = ceil_div(threads, config.cluster);
  // Below eight threads, neighbours would no longer fill whole cache lines.
  config.threads = int(per_cta <= 32 ? std::bit_ceil(greater(per_cta, lesser(chunks, 8)))
                                     : lesser(round_up(per_cta, 32), kMostThreads));
  if (const char* e = std::getenv("FALCHION_TMP_NORM"); e && *e) std::sscanf(e, "%d %d", &config.threads, &config.cluster);
  const int64_t each = ceil_div(chunks, int64_t{config.threads} * config.cluster);
  config.streaming = each > kMostChunks;
  config.chunks = config.streaming ? kUsualChunks : int(each);
  config.rows = greater(kSmallestCta / config.threads, 1);
  return config;
}

NormConfig config_for(const Gpu& gpu, const NormParams& params) {
  const bool has_weight = params.weight.data != nullptr;
  const bool aligned = params.x.width * bytes_of(params.x.dtype) % kChunkBytes == 0 &&
                       has_aligned_rows(params.x, kChunkBytes) && has_aligned_rows(params.out, kChunkBytes) &&
                       (!has_weight || (params.weight.column_stride == bytes_of(params.weight.dtype) &&
                                        is_aligned(params.weight.data, kChunkBytes)));
  NormConfig config{};
  config.dtype = params.x.dtype;
  config.weight_dtype = has_weight ? params.weight.dtype : params.x.dtype;
  config.has_weight = has_weight;
  config.aligned = aligned;
  return spread(config, greater(params.x.width, 1), gpu.has_clusters());
}

}  // namespace

void rms_norm(const Queue& queue, const NormParams& params) {
  if (params.x.count * params.x.width == 0) return;
  const NormConfig config = config_for(queue.gpu(), params);
  const Grid grid{ceil_div(params.x.count, config.rows) * config.cluster, config.cluster};
  kernel_for(queue, config, norm_source).launch(queue, grid, params);
}

std::string rms_norm_kernel_name(const Queue& queue, const NormParams& params) {
  return norm_source(config_for(queue.gpu(), params)).name;
}

std::vector<KernelSource> rms_norm_catalog(bool clusters) {
  constexpr NormConfig kKinds[] = {
      {.dtype = DType::kBFloat16, .weight_dtype = DType::kBFloat16, .has_weight = true, .aligned = true},
      {.dtype = DType::kFloat16, .weight_dtype = DType::kFloat32, .has_weight = true, .aligned = false},
      {.dtype = DType::kFloat32, .weight_dtype = DType::kFloat32, .has_weight = false, .aligned = true},
  };
  std::vector<KernelSource> sources;
  for (const NormConfig& kind : kKinds) {
    for (const int64_t width : {128, 576, 4096, 32768, 262144, 1 << 24}) {
      sources.push_back(norm_source(spread(kind, width, clusters)));
    }
  }
  return sources;
}

}  // namespace falchion::detail::cuda
