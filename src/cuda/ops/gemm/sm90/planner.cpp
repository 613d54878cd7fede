#include "cuda/ops/gemm/sm90/planner.hpp"

#include <algorithm>
#include <map>

namespace falchion::detail::cuda {
namespace {

GemmMachine machine_of(const Queue& queue) {
  GemmMachine machine{queue.partition().multiprocessors, queue.gpu().shared_bytes_per_sm, {}};
  if (queue.gpu().bytes_per_second > 0) machine.bytes_per_second = queue.gpu().bytes_per_second;
  for (int resident = 1; resident <= GemmMachine::kMaxResident; ++resident) {
    const int ctas = machine.clusters[resident - 1][0] = resident * machine.multiprocessors;
    for (int split = 2; split <= kMaxSplit; ++split) {
      machine.clusters[resident - 1][split - 1] =
          lesser(probe(queue).max_active_clusters(queue, split, machine.shared_bytes(resident)), ctas / split);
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

Planner& Planner::of(const Machine& machine) {
  thread_local std::map<Partition, Planner> planners;
  return planners.try_emplace(machine.queue() ? machine.queue()->partition() : Partition{}, machine).first->second;
}

Planner::Planner(const Machine& machine)
    : name_(machine.name()),
      machine_(machine.queue() ? machine_of(*machine.queue()) : kH100),
      tuning_(machine.queue() ? Tuning::default_file() : "") {}

std::optional<GemmPlan> Planner::best(const GemmShape& shape, TileShape tile) {
  if (const auto known = answers_.find({shape, tile}); known != answers_.end()) return known->second;
  const std::vector<GemmPlan> plans = rank_plans(shape, machine_, tile);
  const std::string* const tuned = tuning_.find(name_, shape.name(), shape.m);
  auto found = tuned ? std::ranges::find(plans, *tuned, &GemmPlan::name) : plans.end();
  if (found == plans.end()) found = plans.begin();
  if (answers_.size() == kMostAnswers) answers_.clear();
  return answers_[{shape, tile}] = plans.empty() ? std::nullopt : std::optional(*found);
}

}  // namespace falchion::detail::cuda
