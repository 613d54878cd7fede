// The GPUs of this machine, and the queues on which work goes to them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/driver.hpp"

namespace falchion::detail::cuda {

struct Gpu {
  int index;
  std::string name;
  int sm;       ///< the compute capability whose features are used: 90 for Hopper
  int real_sm;  ///< the same, but under pretend_sm()
  int multiprocessors;
  int shared_bytes_per_sm;
  int shared_bytes_per_cta;
  int64_t memory_bytes;
  double bytes_per_second;  ///< of device memory, at its peak
};

constexpr bool has_clusters(int sm) { return sm >= 90; }

/// Only the data-centre GPUs go past the portable size.
constexpr int largest_cluster(int sm) { return !has_clusters(sm) ? 1 : sm < 110 ? 16 : 8; }

/// The most that one CTA can have. An SM has 1 KiB more, since it keeps so much for each CTA.
constexpr int shared_bytes_per_cta(int sm) {
  return 1024 * (sm == 80 || sm == 87 ? 163 : sm >= 90 && sm < 120 ? 227 : 99);
}

/// Throws if there is no driver or no GPU.
const std::vector<Gpu>& gpus();
const Gpu& gpu(int index);

/// From now on, gpu() describes later GPUs as of this compute capability, or for 0 as FALCHION_AS_SM has it. They
/// then run the kernels of an earlier generation, within its shared memory, which is how those are tested.
void pretend_sm(int sm);

/// The compute capability of a GPU, or nothing if there is no such GPU or no driver.
std::optional<int> find_sm(int index);

/// The context that CUDA's runtime and the frameworks use, and in which kernels are loaded.
Context primary_context(int index);

/// Makes a context current while it lives.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

/// The SMs on which a stream's kernels run: all of a GPU's, or those of a green context.
struct Partition {
  Context context = nullptr;
  uint64_t id = 0;  ///< a later green context may get an earlier one's handle, but not its id
  int multiprocessors = 0;
  int largest_cluster = 0;  ///< an upper bound: only a kernel's occupancy says what fits

  auto operator<=>(const Partition&) const = default;
};

/// A stream of a GPU. One of that GPU's contexts is current while the queue lives, whatever the thread's own device is.
class Queue {
 public:
  Queue(int device_index, Stream stream);

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] const Partition& partition() const { return partition_; }

  void clear(void* data, int64_t bytes) const;

 private:
  const Gpu& gpu_;
  Stream stream_;
  Partition partition_;
  ContextScope scope_;
};

}  // namespace falchion::detail::cuda
