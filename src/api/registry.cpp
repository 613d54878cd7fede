#include "api/registry.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/operators.hpp"

namespace falchion::detail {
namespace {

template <class Problem>
struct Entry {
  std::string_view cpu_name;
  void (*on_cpu)(const Problem&);
  std::vector<const cuda::Family<Problem>*> on_gpu;
};

Entry<NormParams> entry_for(const NormParams*) { return {"cpu_rms_norm", cpu::rms_norm, {&cuda::rms_norm_family()}}; }

Entry<QuantizeProblem> entry_for(const QuantizeProblem*) {
  return {"cpu_quantize", cpu::quantize, {&cuda::quantize_family()}};
}

Entry<GemmProblem> entry_for(const GemmProblem*) {
  return {"cpu_gemm", cpu::gemm, {&cuda::hopper_gemm_family(), &cuda::portable_gemm_family()}};
}

template <class Problem>
const Entry<Problem>& entry() {
  static const Entry<Problem> instance = entry_for(static_cast<const Problem*>(nullptr));
  return instance;
}

/// A fake tensor may name a GPU that is not there.
std::optional<int> sm_of(Device device) {
  return device.kind == Device::Kind::kCuda ? cuda::find_sm(device.index) : std::nullopt;
}

}  // namespace

template <class Problem>
std::string Operator<Problem>::name() const {
  if (!family) return std::string(entry<Problem>().cpu_name);
  const cuda::FamilyInfo& info = family->info();
  if (tile == cuda::kBestTile || info.tiles.size() == 1) return std::string(info.name);
  return concat(info.name, '_', info.tiles[tile][0], 'x', info.tiles[tile][1]);
}

template <class Problem>
std::span<const Operator<Problem>> registered_operators() {
  static const auto all = [] {
    std::vector<Operator<Problem>> operators;
    for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
      for (int tile = 0; tile < std::ssize(family->info().tiles); ++tile) operators.push_back({family, tile});
    }
    operators.push_back({nullptr, 0});
    return operators;
  }();
  return all;
}

template <class Problem>
Operator<Problem> Dispatch<Problem>::best() const {
  if (on_cpu()) return {nullptr, 0};
  return best_on(cuda::gpu(device_.index).sm);
}

template <class Problem>
Operator<Problem> Dispatch<Problem>::best_on(int sm) const {
  const char* obstacle = nullptr;
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    if (!family->info().runs_on(sm)) continue;
    obstacle = family->obstacle(problem_, cuda::kBestTile);
    if (!obstacle) return {family, cuda::kBestTile};
  }
  check_.fail(Error::Kind::kValue, obstacle);
}

template <class Problem>
std::vector<Operator<Problem>> Dispatch<Problem>::ranked(std::optional<int> target) const {
  if (!target && on_cpu()) return {{nullptr, 0}};
  const std::optional<int> present = sm_of(device_);
  std::optional<cuda::Queue> queue;
  std::vector<Operator<Problem>> operators;
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    if (obstacle({family, cuda::kBestTile}, target)) continue;
    if (!queue && present && target.value_or(*present) == present) queue.emplace(device_.index, nullptr);
    std::vector<int> tiles(family->info().tiles.size());
    std::iota(tiles.begin(), tiles.end(), 0);
    if (!problem_.is_empty()) tiles = family->rank(problem_, queue ? &*queue : nullptr);
    for (const int tile : tiles) operators.push_back({family, tile});
  }
  return operators;
}

template <class Problem>
std::optional<std::string> Dispatch<Problem>::obstacle(Operator<Problem> op, std::optional<int> target) const {
  if (!op.family) {
    if (target) return concat("it runs on the CPU, but the target is sm_", *target);
    return on_cpu() ? std::nullopt : std::optional(concat("it runs on the CPU, but the tensors are on ", device_));
  }
  if (!target && on_cpu()) return "it runs on a GPU, but the tensors are on the CPU";
  const cuda::FamilyInfo& info = op.family->info();
  if (const std::optional<int> sm = target ? target : sm_of(device_); sm && !info.runs_on(*sm)) {
    return concat("it needs sm_", info.sm, info.later_too ? " or later" : "", ", but the GPU is sm_", *sm);
  }
  const char* const obstacle = op.family->obstacle(problem_, op.tile);
  return obstacle ? std::optional<std::string>(obstacle) : std::nullopt;
}

template <class Problem>
int64_t Dispatch<Problem>::workspace_bytes(Operator<Problem> op) const {
  return op.family && !problem_.is_empty() ? op.family->workspace_bytes(problem_, op.tile) : 0;
}

template <class Problem>
std::vector<cuda::KernelSource> Dispatch<Problem>::kernels(int target) const {
  const cuda::Family<Problem>& family = *best_on(target).family;
  std::vector<cuda::KernelSource> sources;
  for (int tile = 0; tile < std::ssize(family.info().tiles); ++tile) {
    if (family.obstacle(problem_, tile)) continue;
    std::ranges::move(family.kernels(problem_, tile, target), std::back_inserter(sources));
  }
  return sources;
}

template <class Problem>
std::vector<std::string> Dispatch<Problem>::compile(Operator<Problem> op, int target) const {
  std::vector<std::string> names;
  if (!op.family) return names;
  for (const cuda::KernelSource& source : op.family->kernels(problem_, op.tile, target)) {
    cuda::precompile(source, target);
    names.push_back(source.name);
  }
  return names;
}

template <class Problem>
Operator<Problem> Dispatch<Problem>::without_workspace(Operator<Problem> op) const {
  for (const cuda::Family<Problem>* family : entry<Problem>().on_gpu) {
    const Operator<Problem> other{family, cuda::kBestTile};
    if (!obstacle(other, {}) && workspace_bytes(other) == 0) return other;
  }
  return op;
}

template <class Problem>
void Dispatch<Problem>::run(Operator<Problem> op, const std::optional<TensorSpan>& workspace, Stream stream) const {
  if (bytes_in(workspace) < workspace_bytes(op)) {
    if (bytes_in(workspace) == 0) op = without_workspace(op);
    check_workspace_size(check_, workspace, workspace_bytes(op));
  }
  launch(op, workspace ? workspace->data : nullptr, stream);
}

template <class Problem>
void Dispatch<Problem>::launch(Operator<Problem> op, void* workspace, Stream stream) const {
  if (problem_.is_empty()) return;
  if (!op.family) return entry<Problem>().on_cpu(problem_);
  op.family->run(cuda::Queue(device_.index, stream), problem_, op.tile, workspace);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define FALCHION_REGISTER(Problem)   \
  template struct Operator<Problem>; \
  template class Dispatch<Problem>;  \
  template std::span<const Operator<Problem>> registered_operators()
// NOLINTEND(bugprone-macro-parentheses)

FALCHION_REGISTER(NormParams);
FALCHION_REGISTER(QuantizeProblem);
FALCHION_REGISTER(GemmProblem);

}  // namespace falchion::detail
