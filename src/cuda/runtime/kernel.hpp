// Kernels: described, compiled, loaded once for each GPU, and launched.
#pragma once

#include <deque>
#include <filesystem>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace falchion::detail::cuda {

/// A kernel is one call of a device function in an embedded header, with one struct as its argument.
/// Every part is the library's own text: nothing that a user wrote comes here.
struct KernelSource {
  std::string name;  ///< an identifier, which profilers show
  std::string header;
  std::string function;  ///< within falchion::detail, template arguments included
  std::string params;
  int threads;
  int resident = 1;  ///< CTAs that must fit in an SM's registers
  /// Has its SMs set all their L1 aside as shared memory. The next kernel can then start on them early, even a GEMM.
  bool makes_room = false;
};

/// Compiles for a compute capability such as 90, unless a cache has the result. The code uses the features of `sm`, and
/// runs on `real_sm`. Where compiling is forbidden, a miss throws.
Cubin compile(const KernelSource& source, int sm, int real_sm);
inline Cubin compile(const KernelSource& source, int sm) { return compile(source, sm, sm); }

/// As compile(), and holds on to the result, so that this process needs no compiler and no disk for it again.
void precompile(const KernelSource& source, int sm);

/// The file in a cache folder that holds this compiler's build of the kernel, if there is a whole one.
std::optional<std::filesystem::path> find_in(const std::filesystem::path& root, const KernelSource& source, int sm);

/// Writes that file, or throws. A kernel that the usual cache has is copied from there.
std::filesystem::path compile_into(const std::filesystem::path& root, const KernelSource& source, int sm);

/// Kernels that are not loaded yet will be compiled with FALCHION_RACECHECK, whose use pipeline.cuh explains.
void compile_for_racecheck();

struct Grid {
  int64_t ctas;
  int cluster = 1;
  int shared_bytes = 0;
  /// Persistent CTAs that start beside another kernel's are spread unevenly, and the last clusters may find no room.
  bool may_start_early = true;
};

class Kernel {
 public:
  Kernel(const Queue& queue, const KernelSource& source, const Cubin& cubin);

  /// On GPUs that allow it, the kernel may start before the previous one has ended.
  template <class Params>
  void launch(const Queue& queue, const Grid& grid, const Params& params) const {
    launch_raw(queue, grid, &params);
  }

  /// How many such clusters the queue's SMs run at once, which may be none. A lone CTA counts as a cluster of one.
  [[nodiscard]] int max_active_clusters(const Queue& queue, int cluster, int shared_bytes) const;

 private:
  void launch_raw(const Queue& queue, const Grid& grid, const void* params) const;

  Function function_ = nullptr;
  int threads_;
};

/// The memory cache: the kernel that source_of(config) describes, loaded on the queue's GPU.
template <class Config>
const Kernel& kernel_for(const Queue& queue, const Config& config, KernelSource (*source_of)(const Config&)) {
  struct Loaded {
    const Gpu* gpu;
    Config config;
    decltype(source_of) family;
    Kernel kernel;
  };
  static std::shared_mutex mutex;
  static std::deque<Loaded> loaded;  // never moves its elements
  const auto find = [&]() -> const Kernel* {
    for (const Loaded& entry : loaded) {
      if (entry.config == config && entry.gpu == &queue.gpu() && entry.family == source_of) return &entry.kernel;
    }
    return nullptr;
  };

  if (const std::shared_lock lock(mutex); const Kernel* kernel = find()) return *kernel;
  // Compiling holds no lock, so it never stalls another thread's warm calls.
  const KernelSource source = source_of(config);
  const Cubin cubin = compile(source, queue.gpu().sm, queue.gpu().real_sm);
  const std::unique_lock lock(mutex);
  if (const Kernel* kernel = find()) return *kernel;
  loaded.push_back({&queue.gpu(), config, source_of, Kernel(queue, source, cubin)});
  return loaded.back().kernel;
}

/// For a kernel that has no variants.
template <KernelSource (*Source)()>
const Kernel& kernel_for(const Queue& queue) {
  return kernel_for<int>(queue, 0, [](const int& /*unused*/) { return Source(); });
}

}  // namespace falchion::detail::cuda
