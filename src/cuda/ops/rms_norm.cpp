#include <bit>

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
NormConfig spread(NormConfig config, int64_t width, int sm) {
  constexpr int kFewestChunks = 2;
  constexpr int kMostChunks = 8;
  constexpr int kUsualThreads = 256;
  constexpr int kMostThreads = 512;
  constexpr int kSmallestCta = 128;
  const int most_ctas = has_clusters(sm) ? 8 : 1;

  // As rows grow they get more threads, then more chunks a thread, then more CTAs, and only then larger CTAs: an SM
  // needs several, so that some load while others wait for their sums.
  const auto chunks = uint64_t(ceil_div(width * bytes_of(config.dtype), kChunkBytes));
  config.cluster = int(lesser(std::bit_ceil(ceil_div(chunks, kUsualThreads * kMostChunks)), most_ctas));
  const uint64_t per_cta = ceil_div(chunks, config.cluster);
  const uint64_t threads =
      greater(lesser(ceil_div(per_cta, kFewestChunks), kUsualThreads), ceil_div(per_cta, kMostChunks));
  config.threads = int(threads <= 32 ? std::bit_ceil(threads) : lesser(round_up(threads, 32), kMostThreads));
  const uint64_t each = ceil_div(per_cta, config.threads);
  config.streaming = each > kMostChunks;
  config.chunks = config.streaming ? kMostChunks / 2 : int(each);
  config.rows = greater(kSmallestCta / config.threads, 1);
  return config;
}

NormConfig config_for(const NormParams& params, int sm) {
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
  return spread(config, greater(params.x.width, 1), sm);
}

class RmsNorm final : public Family<NormParams> {
 public:
  RmsNorm() : Family({.name = "cuda_rms_norm"}) {}

  [[nodiscard]] std::vector<KernelSource> kernels(const NormParams& params, int /*tile*/, int sm) const override {
    return {norm_source(config_for(params, sm))};
  }

  void run(const Queue& queue, const NormParams& params, int /*tile*/, void* /*workspace*/) const override {
    const NormConfig config = config_for(params, queue.gpu().sm);
    const Grid grid{ceil_div(params.x.count, config.rows) * config.cluster, config.cluster};
    kernel_for(queue, config, norm_source).launch(queue, grid, params);
  }
};

}  // namespace

const Family<NormParams>& rms_norm_family() {
  static const RmsNorm family;
  return family;
}

std::vector<KernelSource> rms_norm_catalog(int sm) {
  constexpr NormConfig kKinds[] = {
      {.dtype = DType::kBFloat16, .weight_dtype = DType::kBFloat16, .has_weight = true, .aligned = true},
      {.dtype = DType::kFloat16, .weight_dtype = DType::kFloat32, .has_weight = true, .aligned = false},
      {.dtype = DType::kFloat32, .weight_dtype = DType::kFloat32, .has_weight = false, .aligned = true},
  };
  std::vector<KernelSource> sources;
  for (const NormConfig& kind : kKinds) {
    for (const int64_t width : {128, 576, 4096, 32768, 262144, 1 << 24}) {
      sources.push_back(norm_source(spread(kind, width, sm)));
    }
  }
  return sources;
}

}  // namespace falchion::detail::cuda
