// The kernels before and after a mixture of experts' two products.
#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

struct RouteConfig {
  int unit_bytes;
  bool counted;

  bool operator==(const RouteConfig&) const = default;
};

struct CombineConfig {
  DType dtype;
  bool aligned;

  bool operator==(const CombineConfig&) const = default;
};

constexpr int kWarp = 32;

KernelSource count_source() {
  return {.name = "falchion_moe_count",
          .header = "moe/sort.cuh",
          .function = "moe::count",
          .params = "MoeParams",
          .threads = kWarp};
}

KernelSource place_source() {
  return {.name = "falchion_moe_place",
          .header = "moe/sort.cuh",
          .function = "moe::place",
          .params = "MoeParams",
          .threads = MoeParams::kThreads};
}

KernelSource route_source(const RouteConfig& c) {
  const char* const function = c.counted ? "gather" : "route";
  return {.name = concat("falchion_moe_", function, '_', c.unit_bytes, "_bytes"),
          .header = c.counted ? "moe/sort.cuh" : "moe/route.cuh",
          .function = concat("moe::", function, '<', c.unit_bytes, '>'),
          .params = "MoeParams",
          .threads = MoeParams::kThreads};
}

KernelSource combine_source(const CombineConfig& c) {
  return {.name = concat("falchion_moe_combine_", c.dtype, c.aligned ? "" : "_strided"),
          .header = "moe/combine.cuh",
          .function = concat("moe::combine<", literal(c.dtype), ", ", literal(c.aligned), ">"),
          .params = "MoeParams",
          .threads = MoeParams::kThreads};
}

KernelSource rescale_source() {
  return {.name = "falchion_moe_rescale",
          .header = "moe/rescale.cuh",
          .function = "moe::rescale",
          .params = "RescaleParams",
          .threads = MoeParams::kThreads};
}

int64_t row_bytes(const Rows& rows) { return rows.width * bytes_of(rows.dtype); }

bool is_whole_vectors(const Rows& rows) { return has_aligned_rows(rows, 16) && row_bytes(rows) % 16 == 0; }

RouteConfig route_config(const MoeParams& params, bool counted) {
  return {.unit_bytes = is_whole_vectors(params.x) ? 16 : bytes_of(params.x.dtype), .counted = counted};
}

CombineConfig combine_config(const MoeParams& params) { return {params.out.dtype, is_whole_vectors(params.out)}; }

void route_tokens(const Queue& queue, const MoeParams& params) {
  const RouteConfig config = route_config(params, params.segments() > 0);
  if (config.counted) {
    kernel_for<count_source>(queue).launch(queue, {params.segments()}, params);
    if (params.experts > 0) kernel_for<place_source>(queue).launch(queue, {params.experts}, params);
  }
  const int64_t ctas = config.counted ? params.x.count : greater(params.slots, params.experts);
  kernel_for(queue, config, route_source).launch(queue, {ctas}, params);
}

/// Rounds each token once, where its copies would have gone, and routes the codes to `rounded`. A token's scale follows
/// them as a weight on the input would.
void route_in_fp8(const Queue& queue, MoeParams params, const QuantizedRows& rounded) {
  const int64_t tokens = params.x.count;
  QuantizedRows once = rounded;
  once.matrix_rows = once.data.count = once.scale.count = tokens;
  once.data.data = params.gathered.data;
  once.scale.data = once.data.row(tokens);
  const QuantizeProblem rounding{{params.x, once, Rounding::kUp}, false};
  quantize_family().plan(rounding, Machine(queue), {}, 0).plan->run();

  params.x = once.data;
  params.gathered = rounded.data;
  params.weights = once.scale;
  params.weights.column_stride = 0;
  params.weights_on_input = true;
  params.input_weights = reinterpret_cast<float*>(rounded.scale.data);
  route_tokens(queue, params);
}

}  // namespace

void route_and_multiply(const Queue& queue, const MoeParams& params, const AnyPlan& product) {
  const QuantizedRows* const rounded = product->rounded_tokens();
  if (rounded && is_whole_vectors(params.x) && is_whole_vectors(rounded->data)) {
    route_in_fp8(queue, params, *rounded);
    return product->run_on_rounded_tokens();
  }
  route_tokens(queue, params);
  product->run();
}

void rescale_rows(const Queue& queue, const RescaleParams& params) {
  kernel_for<rescale_source>(queue).launch(queue, {params.from.count}, params);
}

void combine_experts(const Queue& queue, const MoeParams& params) {
  const int64_t ctas = params.out.count * ceil_div(row_bytes(params.out), 16 * MoeParams::kThreads);
  kernel_for(queue, combine_config(params), combine_source).launch(queue, {ctas}, params);
}

std::vector<KernelSource> moe_kernels(const MoeProblem& problem) {
  const MoeParams& params = problem.params;
  std::vector sources = {count_source(), place_source(), route_source(route_config(params, false)),
                         route_source(route_config(params, true)), combine_source(combine_config(params))};
  if (problem.rescale) sources.push_back(rescale_source());
  return sources;
}

void clear_ungrouped_rows(const Queue& queue, const UngroupedRows& params) {
  const int64_t ctas =
      lesser(ceil_div(params.out.count, MoeParams::kThreads / kWarp), queue.partition().multiprocessors);
  if (ctas > 0) kernel_for<clear_ungrouped_rows_kernel>(queue).launch(queue, {ctas}, params);
}

KernelSource clear_ungrouped_rows_kernel() {
  return {.name = "falchion_clear_ungrouped_rows",
          .header = "moe/clear.cuh",
          .function = "moe::clear_ungrouped_rows",
          .params = "UngroupedRows",
          .threads = MoeParams::kThreads};
}

std::vector<KernelSource> moe_catalog() {
  return {clear_ungrouped_rows_kernel(),
          rescale_source(),
          count_source(),
          place_source(),
          route_source({16, false}),
          route_source({16, true}),
          route_source({2, true}),
          route_source({4, false}),
          combine_source({DType::kBFloat16, true}),
          combine_source({DType::kFloat16, false}),
          combine_source({DType::kFloat32, false})};
}

}  // namespace falchion::detail::cuda
