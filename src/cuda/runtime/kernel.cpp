#include "cuda/runtime/kernel.hpp"

#include <array>
#include <atomic>
#include <limits>
#include <map>

#include "core/check.hpp"
#include "core/process.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/embedded.hpp"

namespace falchion::detail::cuda {
namespace {

/// Lets this thread load a module while a stream is being captured, so a graph needs no warm-up call.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange_(&mode_); }
  ~RelaxedCapture() { exchange_.function(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Entry<int*>& exchange_ = driver().exchange_capture_mode;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

LaunchAttribute cluster_of(int size) { return {LaunchAttribute::kClusterDimension, {unsigned(size), 1, 1}}; }

LaunchConfig config_of(const Queue& queue, const Grid& grid, int threads, std::span<LaunchAttribute> attributes) {
  if (grid.ctas > std::numeric_limits<int>::max()) fail_at_run_time("a grid of ", grid.ctas, " CTAs is too large");
  return {.grid = {unsigned(grid.ctas), 1, 1},
          .block = {unsigned(threads), 1, 1},
          .shared_bytes = unsigned(grid.shared_bytes),
          .stream = queue.stream(),
          .attributes = attributes.data(),
          .attribute_count = unsigned(attributes.size())};
}

std::string text_of(const KernelSource& source) {
  return concat("#include \"", source.header, "\"\nnamespace falchion::detail {\nextern \"C\" __global__ void ",
                "__launch_bounds__(", source.threads, ", ", source.resident, ") ", source.name,
                "(const __grid_constant__ ", source.params, " params) {\n  ", source.function, "(params);\n}\n}\n");
}

std::atomic<bool> for_racecheck = false;

std::string macros_for(int sm, int real_sm) {
  return concat(sm == real_sm ? "" : concat("#define FALCHION_SM ", sm, '\n'),
                for_racecheck ? "#define FALCHION_RACECHECK\n" : "");
}

/// All that the compiler is given, and the name of the result on disk.
struct Job {
  std::string text;
  std::array<std::string, 4> options;
  std::string key;

  Job(const KernelSource& source, int sm, int real_sm)
      : text(macros_for(sm, real_sm) + text_of(source)),
        // Hopper's tensor-core instructions need the "a".
        options{concat("-arch=sm_", real_sm, real_sm == 90 ? "a" : ""), "-std=c++20", "-default-device",
                "--ptxas-options=-v"} {
    std::string given = text;
    for (const std::string& option : options) given += concat('\n', option);
    key = concat(source.name, ".sm_", real_sm, '.', embedded_digest(), digest(given));
  }
};

struct Precompiled {
  std::mutex mutex;
  std::map<std::pair<int, std::string>, Cubin> cubins;
};

Precompiled& precompiled() {
  static Precompiled instance;
  return instance;
}

}  // namespace

void compile_for_racecheck() { for_racecheck = true; }

void precompile(const KernelSource& source, int sm) {
  Cubin cubin = compile(source, sm);
  const auto no_forks = delay_forks();
  const std::scoped_lock lock(precompiled().mutex);
  precompiled().cubins.try_emplace({sm, text_of(source)}, std::move(cubin));
}

Cubin compile(const KernelSource& source, int sm, int real_sm) {
  const Job job(source, sm, real_sm);
  {
    const auto no_forks = delay_forks();
    const std::scoped_lock lock(precompiled().mutex);
    if (const auto found = precompiled().cubins.find({sm, job.text}); found != precompiled().cubins.end())
      return found->second;
  }
  const std::filesystem::path root = DiskCache::default_folder();
  if (compiling_is_forbidden()) return require_entry(root, job.key, newest_loadable_major());
  const DiskCache cache = DiskCache::of(root, compiler());
  if (auto cubin = cache.find(job.key)) return std::move(*cubin);
  Cubin cubin = run_compiler(job.text, job.options);
  std::ignore = cache.keep(job.key, cubin);  // a cache that cannot be written costs only time
  return cubin;
}

std::optional<std::filesystem::path> find_in(const std::filesystem::path& root, const KernelSource& source, int sm) {
  const Job job(source, sm, sm);
  const DiskCache cache = DiskCache::of(root, compiler());
  return cache.find(job.key) ? std::optional(cache.file_of(job.key)) : std::nullopt;
}

std::filesystem::path compile_into(const std::filesystem::path& root, const KernelSource& source, int sm) {
  const Job job(source, sm, sm);
  const DiskCache cache = DiskCache::of(root, compiler());
  const std::optional<Cubin> known = DiskCache::of(DiskCache::default_folder(), compiler()).find(job.key);
  if (const auto error = cache.keep(job.key, known ? *known : run_compiler(job.text, job.options))) {
    fail_at_run_time(cache.file_of(job.key).string(), " cannot be written: ", error.message());
  }
  return cache.file_of(job.key);
}

Kernel::Kernel(const Queue& queue, const KernelSource& source, const Cubin& cubin) : threads_(source.threads) {
  constexpr int kStaticSharedBytes = 1;      // CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
  constexpr int kMaxDynamicSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
  constexpr int kSharedPercent = 9;          // CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
  constexpr int kLargeClustersAllowed = 14;  // CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED

  const RelaxedCapture relaxed;
  const ContextScope scope(primary_context(queue.gpu().index));  // which outlives green contexts, and lends to them
  Module module = nullptr;
  driver().load_module(&module, cubin.image.data());
  driver().module_function(&function_, module, source.name.c_str());
  int static_bytes = 0;
  driver().function_attribute(&static_bytes, kStaticSharedBytes, function_);
  driver().set_function_attribute(function_, kMaxDynamicSharedBytes, queue.gpu().shared_bytes_per_cta - static_bytes);
  if (source.makes_room) driver().set_function_attribute(function_, kSharedPercent, 100);
  if (has_clusters(queue.gpu().sm)) driver().set_function_attribute(function_, kLargeClustersAllowed, 1);
}

int Kernel::max_active_clusters(const Queue& queue, int cluster, int shared_bytes) const {
  constexpr int kInvalidClusterSize = 912;  // CUDA_ERROR_INVALID_CLUSTER_SIZE

  const Partition& partition = queue.partition();
  if (cluster == 1) {
    int resident = 0;
    driver().max_active_ctas(&resident, function_, threads_, shared_bytes);
    return resident * partition.multiprocessors;
  }
  if (cluster > partition.largest_cluster) return 0;
  const ContextScope scope(partition.context);
  LaunchAttribute attributes[] = {cluster_of(cluster)};
  const LaunchConfig config = config_of(queue, {cluster, cluster, shared_bytes}, threads_, attributes);
  int clusters = 0;
  const auto& query = driver().max_active_clusters;
  const int result = query.function(&clusters, function_, &config);
  if (result != 0 && result != kInvalidClusterSize) fail_driver_call(query.name, result);
  return result == 0 ? clusters : 0;
}

void Kernel::launch_raw(const Queue& queue, const Grid& grid, const void* params) const {
  LaunchAttribute attributes[] = {{LaunchAttribute::kProgrammaticStreamSerialization, {unsigned{grid.may_start_early}}},
                                  cluster_of(grid.cluster)};
  const size_t used = size_t{has_clusters(queue.gpu().sm)} + size_t{grid.cluster > 1};
  const LaunchConfig config = config_of(queue, grid, threads_, std::span(attributes, used));
  void* arguments[] = {const_cast<void*>(params)};
  driver().launch(&config, function_, arguments, nullptr);
}

}  // namespace falchion::detail::cuda
