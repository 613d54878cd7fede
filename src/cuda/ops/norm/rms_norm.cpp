#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/spread.hpp"

namespace falchion::detail::cuda {
namespace {

std::string literal(const NormTypes& t) {
  return concat("{.x = ", cuda::literal(t.x), ", .total = ", cuda::literal(t.total),
                ", .weight = ", cuda::literal(t.weight), ", .has_weight = ", cuda::literal(t.has_weight),
                ", .weight_access = ", cuda::literal(t.weight_access), "}");
}

std::string label(const NormTypes& t) {
  return concat(t.x, t.total == t.x ? "" : concat("_in_", t.total), t.has_weight ? concat("_by_", t.weight) : "");
}

NormTypes types_of(const Rows& x, const Rows& total, const Rows& weight) {
  return {x.dtype, total.dtype, weight.data ? weight.dtype : x.dtype, weight.data != nullptr,
          access_to(weight, chunk_length(total.dtype))};
}

KernelSource forward_source(const NormConfig& c) {
  return {.name = concat(c.adds ? "falchion_add_rms_norm_" : "falchion_rms_norm_", label(c.types),
                         c.quantizes ? concat("_to_", info_of(c.format).name) : "", cuda::label(c.spread)),
          .header = "norm/rms_norm.cuh",
          .function = concat("norm::rms_norm<NormConfig{.types = ", literal(c.types),
                             ", .adds = ", cuda::literal(c.adds), ", .quantizes = ", cuda::literal(c.quantizes),
                             ", .format = ", cuda::literal(c.format), ", .spread = ", cuda::literal(c.spread), "}>"),
          .params = "NormParams",
          .threads = c.spread.threads * c.spread.rows};
}

/// Rows of an odd width are shifted, which costs each thread so much that it pays to give it more chunks.
Spread forward_spread(int64_t width, DType dtype, RowAccess access, const Machine& machine) {
  SpreadLimits limits = kForwardLimits;
  if (width % chunk_length(dtype) != 0) limits.usual_chunks = 6;
  return spread_of(width, dtype, access, machine, limits);
}

NormConfig config_for(const NormParams& p, const Machine& machine) {
  const NormTypes types = types_of(p.x, p.adds ? p.total : p.x, p.weight);
  const RowAccess access = common_access(chunk_length(types.total), p.x, p.out, p.residual, p.total, p.quantized);
  return {types, p.adds, p.quantizes, p.quantized.format, forward_spread(p.x.width, types.total, access, machine)};
}

class RmsNorm final : public Family<NormParams> {
 public:
  RmsNorm() : Family({.name = "cuda_rms_norm"}) {}

  [[nodiscard]] std::vector<KernelSource> kernels(const NormParams& params, int /*tile*/, int sm) const override {
    return for_any_cluster_limit(
        sm, [&](const Machine& machine) { return std::vector{forward_source(config_for(params, machine))}; });
  }

  [[nodiscard]] Planned<NormParams> plan(const NormParams& params, const Machine& machine, const Offer& /*offer*/,
                                         int /*tile*/) const override {
    return {SimplePlan([&params, queue = machine.queue(), config = config_for(params, machine)] {
      queue->clear(params.quantized.scale.data, params.quantized.bytes_to_clear());
      kernel_for(*queue, config, forward_source).launch(*queue, grid_of(config.spread, params.x.count), params);
    })};
  }
};

/// A column takes four times the forward pass's registers.
constexpr SpreadLimits kBackwardLimits{.usual_chunks = 2, .most_chunks = 2, .smallest_cta = 256, .persistent = true};

KernelSource backward_source(const NormBackwardConfig& c) {
  return {.name = concat(c.has_d_total || c.has_d_residual ? "falchion_add_" : "falchion_", "rms_norm_backward_",
                         label(c.types), c.types.has_weight && !c.has_d_weight ? "_frozen" : "", cuda::label(c.spread)),
          .header = "norm/backward.cuh",
          .function = concat("norm::backward<NormBackwardConfig{.types = ", literal(c.types), ", .has_d_total = ",
                             cuda::literal(c.has_d_total), ", .has_d_residual = ", cuda::literal(c.has_d_residual),
                             ", .has_d_weight = ", cuda::literal(c.has_d_weight),
                             ", .spread = ", cuda::literal(c.spread), "}>"),
          .params = "NormBackwardParams",
          .threads = c.spread.threads * c.spread.rows};
}

KernelSource reduce_source(const DType& dtype) {
  return {.name = concat("falchion_rms_norm_reduce_", dtype),
          .header = "norm/backward.cuh",
          .function = concat("norm::reduce_partials<", cuda::literal(dtype), ">"),
          .params = "NormBackwardParams",
          .threads = kPlainThreads};
}

/// Room for the weight's gradient from as many CTAs or clusters as are worth running at once.
Rows partials_for(const Rows& total, const Gpu& gpu, WorkspaceParts& workspace) {
  constexpr int kThreadsPerSm = 576;  // more rows in flight than these have slow device memory down
  const Spread s = spread_of(total.width, total.dtype, {}, Machine(gpu.sm), kBackwardLimits);
  const int at_once = gpu.multiprocessors * (kThreadsPerSm / (s.threads * s.rows)) / s.cluster;
  const int64_t groups = lesser(ceil_div(total.count, s.rows), greater(at_once, 1));
  const Rows like{.count = groups, .width = round_up(total.width, s.length), .dtype = DType::kFloat32};
  return contiguous_rows(workspace.take(like.count * like.width * int{sizeof(float)}), like);
}

}  // namespace

const Family<NormParams>& rms_norm_family() {
  static const RmsNorm family;
  return family;
}

int64_t rms_norm_backward_workspace_bytes(const Rows& total, const Gpu& gpu) {
  WorkspaceParts parts(nullptr);
  partials_for(total, gpu, parts);
  return parts.bytes_needed();
}

void rms_norm_backward(const Queue& queue, NormBackwardParams p, void* workspace) {
  if (p.total.width == 0) return;
  const NormTypes types = types_of(p.d_out, p.total, p.weight);
  const RowAccess access = common_access(chunk_length(types.total), p.total, p.d_out, p.d_x, p.d_total, p.d_residual);
  const NormBackwardConfig config{types, p.d_total.data != nullptr, p.d_residual.data != nullptr,
                                  p.d_weight.data != nullptr,
                                  spread_of(p.total.width, types.total, access, Machine(queue), kBackwardLimits)};
  WorkspaceParts parts(workspace);
  if (config.has_d_weight) p.partials = partials_for(p.total, queue.gpu(), parts);

  if (p.total.count > 0) {
    const Kernel& kernel = kernel_for(queue, config, backward_source);
    Grid grid = grid_of(config.spread, p.total.count);
    if (config.has_d_weight) {
      p.partials.count = lesser(p.partials.count, kernel.max_active_clusters(queue, grid.cluster, 0));
      grid.ctas = p.partials.count * grid.cluster;
      grid.may_start_early = false;
    }
    kernel.launch(queue, grid, p);
  }
  if (config.has_d_weight) {
    kernel_for(queue, p.d_weight.dtype, reduce_source).launch(queue, {ceil_div(p.total.width, kReduceColumns)}, p);
  }
}

std::vector<KernelSource> rms_norm_catalog(int sm) {
  using enum DType;
  using enum RowAccess;
  constexpr NormTypes kUsual{kBFloat16, kBFloat16, kBFloat16, true, kAligned};
  constexpr std::pair<NormTypes, RowAccess> kKinds[] = {{kUsual, kAligned},
                                                        {{kFloat16, kFloat16, kFloat32, true, kShifted}, kShifted},
                                                        {{kFloat32, kFloat32, kFloat32, false, kAligned}, kStrided}};
  std::vector<KernelSource> sources = {reduce_source(kBFloat16)};
  const auto add = [&](const NormTypes& types, bool adds, std::optional<Format> format, int64_t width,
                       RowAccess access) {
    const Spread spread = forward_spread(width, types.total, access, Machine(sm));
    sources.push_back(forward_source({types, adds, format.has_value(), format.value_or(Format{}), spread}));
  };
  const auto add_backward = [&](const NormTypes& types, bool adds, int64_t width, RowAccess access) {
    const Spread spread = spread_of(width, types.total, access, Machine(sm), kBackwardLimits);
    sources.push_back(backward_source({types, adds, types.x != types.total, types.has_weight, spread}));
  };
  for (const auto& [types, access] : kKinds) {
    for (const int64_t width : {128, 4096, 32768, 262144, 1 << 24}) {
      add(types, false, {}, width, access);
      add_backward(types, false, width, access);
    }
  }
  for (const Format format : kFloatFormats) {
    if (info_of(format).block_rows == 1) add(kUsual, true, format, 4096, kAligned);
  }
  add({kBFloat16, kFloat32, kFloat32, true, kRagged}, true, Format::kMxfp4, 4098, kShifted);
  add({kBFloat16, kBFloat16, kBFloat16, true, kRagged}, false, {}, 4099, kShifted);
  add({kBFloat16, kBFloat16, kFloat16, true, kStrided}, false, {}, 4099, kRagged);
  add(kUsual, true, Format::kFp8Row, 1 << 24, kAligned);
  add_backward(kUsual, true, 4096, kAligned);
  add_backward({kBFloat16, kFloat32, kFloat32, true, kRagged}, true, 4099, kShifted);
  return sources;
}

}  // namespace falchion::detail::cuda
