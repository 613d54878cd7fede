#include <algorithm>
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

/// The kernel wants x as a TMA matrix, packed weights, and a result with adjacent columns and evenly spaced rows.
/// Whatever is not so takes a detour through the workspace; no weight is widened on the way.
struct Detours {
  bool copies_x;
  bool packs;
  bool copies_out;
  // What the kernel sees.
  Rows x;
  Rows out;
  uint8_t* weights;
  int64_t workspace_bytes;

  Detours(const GemmProblem& p, void* workspace)
      : copies_x(!is_tma_matrix(p.a.data)),
        packs(!p.b.is_packed),
        copies_out(p.out.levels > 1 || !has_aligned_rows(p.out, 1)) {
    WorkspaceParts parts(workspace);
    const auto stand_in = [&](const Rows& rows) {
      const int64_t pitch = round_up(rows.width * bytes_of(rows.dtype), 16);
      Rows result = contiguous_rows(parts.take(rows.count * pitch), rows);
      result.level[0].stride = pitch;
      return result;
    };
    x = copies_x ? stand_in(p.a.data) : p.a.data;
    weights = packs ? parts.take(p.b.packed_layout().bytes()) : p.b.data.data;
    out = copies_out ? stand_in(p.out) : p.out;
    workspace_bytes = parts.bytes_needed();
  }
};

GemmShape shape_of(const GemmProblem& p, const Detours& detours) {
  return {.m = p.out.count,
          .n = p.n(),
          .k = p.k(),
          .format = p.b.format,
          .activation = p.a.data.dtype,
          .out = p.out.dtype,
          .tma_out = bytes_of(p.out.dtype) == 2 && is_tma_matrix(detours.out) && p.n() % 8 == 0};
}

int tile_index(const GemmPlan& plan) {
  return int(std::ranges::find(gemm_tiles(), plan.config.tile) - gemm_tiles().begin());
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

  /// Every tile has a plan for every shape.
  const GemmPlan& best(const GemmShape& shape, int tile) {
    const uint64_t hash =
        (((shape.m * 8191 + shape.n) * 8191 + shape.k + int(shape.format)) * 31 + tile) * 0x9E3779B97F4A7C15;
    Choice& choice = recent_[hash >> (64 - kRecentBits)];
    if (choice.shape != shape || choice.tile != tile) {
      const std::vector<GemmPlan> plans = rank_plans(shape, machine_);
      choice = {shape, tile, tile == kBestTile ? plans.front() : *std::ranges::find(plans, tile, tile_index)};
    }
    return choice.plan;
  }

 private:
  static constexpr int kRecentBits = 10;

  struct Choice {
    GemmShape shape;
    int tile;
    GemmPlan plan;
  };

  GemmMachine machine_;
  std::array<Choice, 1 << kRecentBits> recent_{};
};

void launch(const Queue& queue, const GemmProblem& p, const Detours& detours, const GemmPlan& plan) {
  const GemmConfig& config = plan.config;
  const PackedLayout layout = p.b.packed_layout();
  const Rows& out = detours.out;
  const int box_tokens = int(lesser(out.count, config.tile.tokens));
  const GemmParams params{
      .x = swizzled_tile_map(detours.x, box_tokens),
      .staged_out = config.store == GemmStore::kStaged ? swizzled_tile_map(out, config.tile.tokens) : TensorMap{},
      .weights = detours.weights,
      .summaries = reinterpret_cast<const RowSummary*>(detours.weights + layout.summary_offset(0)),
      .global_scale = {p.b.global_scale.data, p.b.global_scale.level[0].stride, DType::kFloat32},
      .bias = {p.bias.data, p.bias.column_stride, p.bias.dtype},
      .out = out.data,
      .out_stride = out.level[0].stride,
      .m = int(out.count),
      .n = int(out.width),
      .steps = int(layout.steps()),
      .box_tokens = box_tokens,
      .stages = plan.stages,
      .split = plan.split,
      .prefetch_steps = plan.prefetch_steps,
      .paired_out = out.width % 2 == 0 && has_aligned_rows(out, 4)};

  if (detours.copies_x) copy(queue, {p.a.data, detours.x});
  if (detours.packs) pack(queue, {p.b.quantized_rows(), detours.weights, layout, 1});
  kernel_for(queue, config, gemm_source)
      .launch(queue, {plan.ctas, plan.split, config.shared_bytes(plan.stages)}, params);
  if (detours.copies_out) copy(queue, {out, p.out});
}

std::vector<TileShape> tile_shapes() {
  std::vector<TileShape> shapes;
  for (const GemmTile& tile : gemm_tiles()) shapes.push_back({tile.tokens, tile.rows()});
  return shapes;
}

class HopperGemm final : public Family<GemmProblem> {
 public:
  HopperGemm()
      : Family({.name = "hopper_gemm", .sm = 90, .later_too = false, .instruction = "wgmma", .tiles = tile_shapes()}) {}

  [[nodiscard]] const char* obstacle(const GemmProblem& p) const override {
    if (p.a.scaled || bytes_of(p.a.data.dtype) != 2) return "A must be bfloat16 or float16, with no scales";
    if (!p.b.has_format || !has_packed_layout(p.b.format)) return "B must be nvfp4, mxfp4 or mxfp8";
    if (p.b.matrices > 1) return "it takes no batch of B";
    if (p.k() == 0) return "K must not be 0";
    if (p.user_epilogue) return "it takes no epilogue";
    if (!is_floating(p.out.dtype)) return "out must be float32, float16 or bfloat16";
    if (p.accumulator != DType::kFloat32 && p.accumulator != p.out.dtype) {
      return "accumulator_type must be float32, or the type of out";
    }
    return nullptr;
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& p, const Queue* queue) const override {
    const GemmMachine& machine = queue ? Planner::of(*queue).machine() : kH100;
    std::vector<int> order;
    for (const GemmPlan& plan : rank_plans(shape_of(p, Detours(p, nullptr)), machine)) {
      if (std::ranges::count(order, tile_index(plan)) == 0) order.push_back(tile_index(plan));
    }
    return order;
  }

  [[nodiscard]] int64_t workspace_bytes(const GemmProblem& p, int /*tile*/) const override {
    return Detours(p, nullptr).workspace_bytes;
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& p, int index, int /*sm*/) const override {
    const Detours detours(p, nullptr);
    const GemmShape shape = shape_of(p, detours);
    const GemmTile& tile = gemm_tiles()[index];
    std::vector<KernelSource> sources = {probe_source(kGroupLanes)};
    for (const int split : {1, 2}) {
      sources.push_back(
          gemm_source({shape.format, shape.activation, shape.out, store_for(tile, split, shape.tma_out), tile}));
    }
    if (detours.copies_x) sources.push_back(copy_kernel(shape.activation));
    if (detours.packs) sources.push_back(pack_kernel(shape.format));
    if (detours.copies_out) sources.push_back(copy_kernel(shape.out));
    return sources;
  }

  void run(const Queue& queue, const GemmProblem& p, int tile, void* workspace) const override {
    const Detours detours(p, workspace);
    launch(queue, p, detours, Planner::of(queue).best(shape_of(p, detours), tile));
  }
};

}  // namespace

const Family<GemmProblem>& hopper_gemm_family() {
  static const HopperGemm family;
  return family;
}

std::vector<GemmPlan> hopper_plans(const Queue& queue, const GemmProblem& problem) {
  return rank_plans(shape_of(problem, Detours(problem, nullptr)), Planner::of(queue).machine());
}

void run_hopper_plan(const Queue& queue, const GemmProblem& problem, const GemmPlan& plan) {
  launch(queue, problem, Detours(problem, nullptr), plan);
}

std::vector<KernelSource> hopper_gemm_catalog() {
  std::vector<KernelSource> sources = {probe_source(kGroupLanes)};
  for (const Format format : kPackedFormats) {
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
