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
};

constexpr bool has_clusters(int sm) { return sm >= 90; }

/// Only the data-centre GPUs go past the portable size.
constexpr int largest_cluster(int sm) { return !has_clusters(sm) ? 1 : sm < 110 ? 16 : 8; }

/// Throws if there is no driver or no GPU.
const std::vector<Gpu>& gpus();
const Gpu& gpu(int index);

/// From now on, gpu() describes later GPUs as of this compute capability, or for 0 as they are. They then run the
/// kernels of an earlier generation, which is how those are tested.
void pretend_sm(int sm);

/// The compute capability of a GPU, or nothing if there is no such GPU or no driver.
std::optional<int> find_sm(int index);

/// A stream of a GPU. That GPU's primary context, which CUDA's runtime and the frameworks use, is current while the
/// queue lives, whatever the thread's own device is.
class Queue {
 public:
  Queue(int device_index, Stream stream);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  void clear(void* data, int64_t bytes) const;

 private:
  const Gpu& gpu_;
  Stream stream_;
  bool pushed_ = false;
};

}  // namespace falchion::detail::cuda
