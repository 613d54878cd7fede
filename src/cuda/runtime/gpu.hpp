// The GPUs of this machine, and the queues on which work goes to them.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/driver.hpp"

namespace falchion::detail::cuda {

struct Gpu {
  int index;
  std::string name;
  int sm;  ///< compute capability: 90 for Hopper
  int multiprocessors;
  int shared_bytes_per_sm;
  int shared_bytes_per_cta;
  int64_t memory_bytes;

  [[nodiscard]] bool has_clusters() const { return sm >= 90; }
  /// NVRTC's name for it. Hopper's tensor-core instructions need the "a".
  [[nodiscard]] std::string target() const { return "sm_" + std::to_string(sm) + (sm == 90 ? "a" : ""); }
};

/// Throws if there is no driver or no GPU.
const std::vector<Gpu>& gpus();
const Gpu& gpu(int index);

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
