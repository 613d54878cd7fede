#include "cuda/ops/machine.hpp"

#include <map>

#include "core/check.hpp"

namespace falchion::detail::cuda {

int Machine::largest_cluster() const {
  if (!queue_) return largest_cluster_;
  if (!has_clusters(sm_)) return 1;
  thread_local std::map<Partition, int> answers;
  if (const auto known = answers.find(queue_->partition()); known != answers.end()) return known->second;
  int size = cuda::largest_cluster(sm_);
  while (size > 1 && probe(*queue_).max_active_clusters(*queue_, size, queue_->gpu().shared_bytes_per_cta) == 0)
    size /= 2;
  return answers[queue_->partition()] = size;
}

std::string Machine::name() const {
  if (!queue_) return {};
  const Gpu& gpu = queue_->gpu();
  return multiprocessors() == gpu.multiprocessors ? gpu.name : concat(multiprocessors(), " SMs of ", gpu.name);
}

const Kernel& probe(const Queue& queue) { return kernel_for<probe_source>(queue); }

KernelSource probe_source() {
  return {.name = "falchion_probe",
          .header = "falchion/common/base.hpp",
          .function = "(void)",
          .params = "int",
          .threads = 128};
}

}  // namespace falchion::detail::cuda
