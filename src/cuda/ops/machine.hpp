// What a plan may count on.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

/// The SMs that a stream's kernels run on, or a stand-in for them where there is no GPU at hand.
class Machine {
 public:
  explicit Machine(const Queue& queue) : queue_(&queue), sm_(queue.gpu().sm) {}
  /// A stand-in of an H100's size. Its plans can be read, but not run.
  explicit Machine(int sm, int largest_cluster = 16)
      : sm_(sm), largest_cluster_(lesser(largest_cluster, cuda::largest_cluster(sm))) {}

  [[nodiscard]] const Queue* queue() const { return queue_; }
  [[nodiscard]] int sm() const { return sm_; }
  [[nodiscard]] int multiprocessors() const { return queue_ ? queue_->partition().multiprocessors : 132; }

  /// For each of so many CTAs on an SM. It is never more than the compute capability promises, since kernels that were
  /// compiled ahead count on that.
  [[nodiscard]] int shared_bytes(int resident) const {
    constexpr int kReserved = 1024;  // for each CTA
    const int usual = shared_bytes_per_cta(sm_) + kReserved;
    return (queue_ ? lesser(queue_->gpu().shared_bytes_per_sm, usual) : usual) / resident - kReserved;
  }

  /// The largest power of two of CTAs that can be a cluster, if each needs a whole SM. Asking loads the probe.
  [[nodiscard]] int largest_cluster() const;

  /// As tuning files have it.
  [[nodiscard]] std::string name() const;

 private:
  const Queue* queue_ = nullptr;
  int sm_;
  int largest_cluster_ = 0;
};

/// The driver answers questions about occupancy only for a loaded kernel. This one is never launched.
const Kernel& probe(const Queue& queue);
KernelSource probe_source();

/// All the kernels that list(machine) gives for any largest_cluster(), those for a whole GPU first.
template <class List>
std::vector<KernelSource> for_any_cluster_limit(int sm, const List& list) {
  std::vector<KernelSource> sources = list(Machine(sm));
  const size_t usual = sources.size();
  for (int limit = largest_cluster(sm) / 2; limit >= 1; limit /= 2) {
    for (KernelSource& source : list(Machine(sm, limit))) {
      if (std::ranges::count(sources, source.name, &KernelSource::name) == 0) sources.push_back(std::move(source));
    }
  }
  if (sources.size() > usual) sources.push_back(probe_source());
  return sources;
}

}  // namespace falchion::detail::cuda
