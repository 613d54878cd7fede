#include <map>

#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace falchion::detail::cuda {
namespace {

KernelSource gemm_source(const GemmConfig& c) {
  return {.name = kernel_name(c),
          .header = "gemm/hopper.cuh",
          .function = concat("gemm::hopper<GemmConfig{.format = ", literal(c.format), ", .activation = ",
                             literal(c.activation), ", .out = ", literal(c.out), ", .store = GemmStore(", int(c.store),
                             "), .tile = {.tokens = ", c.tile.tokens, ", .warpgroups = ", c.tile.warpgroups,
                             ", .steps = ", c.tile.steps, ", .resident = ", c.tile.resident, "}}>"),
          .params = "GemmParams",
          .threads = c.tile.threads(),
          .resident = c.tile.resident};
}

/// The driver answers questions about occupancy only for a loaded kernel. This one is never launched.
KernelSource probe_source(const int& threads) {
  return {.name = "falchion_probe",
          .header = "falchion/common/base.hpp",
          .function = "(void)",
          .params = "int",
          .threads = threads};
}

GemmMachine machine_of(const Queue& queue) {
  GemmMachine machine{queue.gpu().multiprocessors, queue.gpu().shared_bytes_per_sm, {}};
  const Kernel& probe = kernel_for(queue, kGroupLanes, probe_source);
  for (int resident = 1; resident <= GemmMachine::kMaxResident; ++resident) {
    machine.clusters[resident - 1][0] = resident * machine.multiprocessors;
    for (int split = 2; split <= kMaxSplit; ++split) {
      machine.clusters[resident - 1][split - 1] =
          probe.max_active_clusters(queue, split, machine.shared_bytes(resident));
    }
  }
  return machine;
}

bool has_products(const LinearProblem& p) { return p.x.count > 0 && p.x.width > 0 && p.out.width > 0; }

/// The kernel wants x as a TMA matrix, packed weights, and a result with adjacent columns and evenly spaced rows.
/// Whatever is not so takes a detour through the workspace; no weight is widened on the way.
struct Detours {
  static constexpr int64_t kAlignment = 256;

  int64_t x_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t out_bytes = 0;

  explicit Detours(const LinearProblem& p) {
    if (!has_products(p)) return;
    const auto size_of = [](const Rows& rows) {
      return round_up(rows.count * rows.width * bytes_of(rows.dtype), kAlignment);
    };
    if (!is_tma_matrix(p.x)) x_bytes = size_of(p.x);
    if (!p.is_packed) weight_bytes = round_up(p.weight.layout.bytes(), kAlignment);
    if (p.out.levels > 1 || !has_aligned_rows(p.out, 1)) out_bytes = size_of(p.out);
  }

  [[nodiscard]] int64_t workspace_bytes() const {
    const int64_t total = x_bytes + weight_bytes + out_bytes;
    return total == 0 ? 0 : total + kAlignment;
  }

  /// The problem that the kernel sees.
  [[nodiscard]] LinearProblem reroute(LinearProblem problem, void* workspace) const {
    uint8_t* const base = static_cast<uint8_t*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kAlignment;
    if (x_bytes) problem.x = contiguous_rows(base, problem.x);
    if (weight_bytes) problem.weight.packed = base + x_bytes;
    if (out_bytes) problem.out = contiguous_rows(base + x_bytes + weight_bytes, problem.out);
    return problem;
  }
};

void check_supported(const Gpu& gpu, const LinearProblem& problem) {
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  const Check check("linear");
  check.type(problem.x.dtype != DType::kFloat32, "on a GPU x must be bfloat16 or float16, but is ", problem.x.dtype);
  check.value(problem.x.count <= kMostTokens, "on a GPU x may have at most 2^30 rows, but has ", problem.x.count);
  if (gpu.sm != 90) {
    check.fail(Error::Kind::kRuntime, "the GPU kernel needs Hopper (sm_90), but the ", gpu.name, " is sm_", gpu.sm);
  }
}

GemmShape shape_of(const LinearProblem& p) {
  const Rows out = Detours(p).out_bytes ? contiguous_rows(nullptr, p.out) : p.out;
  return {.m = p.x.count,
          .n = p.out.width,
          .k = p.x.width,
          .format = p.weight.layout.format,
          .activation = p.x.dtype,
          .out = p.out.dtype,
          .tma_out = bytes_of(out.dtype) == 2 && is_tma_matrix(out)};
}

/// What a thread has worked out for one GPU. A model has few shapes, and a warm call should not rank plans again.
class Planner {
 public:
  static Planner& of(const Queue& queue) {
    thread_local std::map<int, Planner> planners;
    return planners.try_emplace(queue.gpu().index, queue).first->second;
  }

  explicit Planner(const Queue& queue) : machine_(machine_of(queue)) {}

  [[nodiscard]] const GemmMachine& machine() const { return machine_; }

  const GemmPlan& best(const GemmShape& shape) {
    const uint64_t hash = ((shape.m * 8191 + shape.n) * 8191 + shape.k + int(shape.format)) * 0x9E3779B97F4A7C15;
    auto& [remembered, plan] = recent_[hash >> (64 - kRecentBits)];
    if (remembered != shape) {
      plan = rank_plans(shape, machine_).front();
      remembered = shape;
    }
    return plan;
  }

 private:
  static constexpr int kRecentBits = 10;

  GemmMachine machine_;
  std::array<std::pair<GemmShape, GemmPlan>, 1 << kRecentBits> recent_{};
};

void launch_gemm(const Queue& queue, const LinearProblem& p, const GemmPlan& plan) {
  const GemmConfig& config = plan.config;
  const int box_tokens = int(lesser(p.x.count, config.tile.tokens));
  const GemmParams params{
      .x = swizzled_tile_map(p.x, box_tokens),
      .staged_out = config.store == GemmStore::kStaged ? swizzled_tile_map(p.out, config.tile.tokens) : TensorMap{},
      .weights = p.weight.packed,
      .summaries = reinterpret_cast<const RowSummary*>(p.weight.packed + p.weight.layout.summary_offset(0)),
      .global_scale = {p.global_scale.data, p.global_scale.level[0].stride, DType::kFloat32},
      .bias = {p.bias.data, p.bias.column_stride, p.bias.dtype},
      .out = p.out.data,
      .out_stride = p.out.level[0].stride,
      .m = int(p.out.count),
      .n = int(p.out.width),
      .steps = int(p.weight.layout.steps()),
      .box_tokens = box_tokens,
      .stages = plan.stages,
      .split = plan.split,
      .prefetch_steps = plan.prefetch_steps,
      .paired_out = p.out.width % 2 == 0 && has_aligned_rows(p.out, 4)};
  kernel_for(queue, config, gemm_source)
      .launch(queue, {plan.ctas, plan.split, config.shared_bytes(plan.stages)}, params);
}

/// A sum of no products is zero, so every row of the result is the bias.
void fill_with_bias(const Queue& queue, const LinearProblem& p) {
  Rows bias = p.bias;
  bias.level[0] = {p.out.count, 0};
  copy(queue, {bias, p.out});
}

}  // namespace

int64_t linear_workspace_bytes(const LinearProblem& problem) { return Detours(problem).workspace_bytes(); }

std::vector<GemmPlan> linear_plans(const Queue& queue, const LinearProblem& problem) {
  check_supported(queue.gpu(), problem);
  if (!has_products(problem)) return {};
  return rank_plans(shape_of(problem), Planner::of(queue).machine());
}

void linear(const Queue& queue, const LinearProblem& problem, void* workspace, const GemmPlan* plan) {
  check_supported(queue.gpu(), problem);
  if (!has_products(problem)) return fill_with_bias(queue, problem);

  const Detours detours(problem);
  const LinearProblem rerouted = detours.reroute(problem, workspace);
  if (detours.x_bytes) copy(queue, {problem.x, rerouted.x});
  if (detours.weight_bytes) pack(queue, rerouted.weight);
  launch_gemm(queue, rerouted, plan ? *plan : Planner::of(queue).best(shape_of(problem)));
  if (detours.out_bytes) copy(queue, {rerouted.out, problem.out});
}

std::vector<KernelSource> gemm_catalog() {
  std::vector<KernelSource> sources = {probe_source(kGroupLanes)};
  for (const Format format : kFormats) {
    for (const GemmTile& tile : gemm_tiles()) {
      const GemmStore usual = store_for(tile, 1, true);
      sources.push_back(gemm_source({format, DType::kBFloat16, DType::kBFloat16, usual, tile}));
      sources.push_back(gemm_source({format, DType::kBFloat16, DType::kFloat32, GemmStore::kDirect, tile}));
      sources.push_back(gemm_source({format, DType::kFloat16, DType::kFloat16, GemmStore::kReduce, tile}));
    }
  }
  return sources;
}

}  // namespace falchion::detail::cuda
