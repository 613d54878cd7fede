#include "cuda/ops/gemm/sm90/planner.hpp"

#include <algorithm>
#include <map>

#include "cuda/ops/gemm/sm90/kernel.hpp"

namespace falchion::detail::cuda {
namespace {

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

}  // namespace

size_t Planner::Hash::operator()(const Question& question) const {
  const auto& [s, tile] = question;
  uint64_t hash = 0;
  for (const int64_t part :
       {s.m, s.n, s.k, s.batches + s.groups, int64_t{tile[0] * 257 + tile[1]},
        int64_t{int(s.w.format) << 12 | int(s.w.element) << 8 | int(s.x.element) << 4 | int(s.activation)}}) {
    hash = (hash + part) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

Planner& Planner::of(const Queue& queue) {
  thread_local std::map<int, Planner> planners;
  return planners.try_emplace(queue.gpu().index, queue).first->second;
}

Planner::Planner(const Queue& queue) : gpu_name_(queue.gpu().name), machine_(machine_of(queue)) {}

const GemmPlan& Planner::best(const GemmShape& shape, TileShape tile) {
  if (const auto known = answers_.find({shape, tile}); known != answers_.end()) return known->second;
  const std::vector<GemmPlan> plans = rank_plans(shape, machine_);
  const auto fits = [&](const GemmPlan& plan) { return tile == TileShape{} || tile_shape(plan.config.tile) == tile; };
  const std::string* const tuned = tuning_.find(gpu_name_, shape.name(), shape.m);
  const auto found =
      std::ranges::find_if(plans, [&](const GemmPlan& plan) { return tuned && fits(plan) && plan.name() == *tuned; });
  if (answers_.size() == kMostAnswers) answers_.clear();
  return answers_[{shape, tile}] = found != plans.end() ? *found : *std::ranges::find_if(plans, fits);
}

}  // namespace falchion::detail::cuda
