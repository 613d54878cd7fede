#include "cuda/runtime/gpu.hpp"

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/check.hpp"

namespace falchion::detail::cuda {
namespace {

int handle_of(int index) {
  int handle = 0;
  driver().device_get(&handle, index);
  return handle;
}

Gpu describe(int index) {
  constexpr int kMultiprocessors = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
  constexpr int kMemoryKilohertz = 36;  // CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE
  constexpr int kBusBits = 37;          // CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH
  constexpr int kMajor = 75;            // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int kMinor = 76;            // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
  constexpr int kSharedPerSm = 81;      // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
  constexpr int kSharedPerCta = 97;     // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN

  const int handle = handle_of(index);
  const auto attribute = [handle](int which) {
    int value = 0;
    driver().device_attribute(&value, which, handle);
    return value;
  };
  char name[256] = {};
  driver().device_name(name, sizeof(name) - 1, handle);
  size_t memory = 0;
  driver().device_memory(&memory, handle);
  const int sm = 10 * attribute(kMajor) + attribute(kMinor);
  return {.index = index,
          .name = name,
          .sm = sm,
          .real_sm = sm,
          .multiprocessors = attribute(kMultiprocessors),
          .shared_bytes_per_sm = attribute(kSharedPerSm),
          .shared_bytes_per_cta = attribute(kSharedPerCta),
          .memory_bytes = int64_t(memory),
          .bytes_per_second = 2e3 * attribute(kMemoryKilohertz) * attribute(kBusBits) / 8};
}

/// Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD stand for streams of whichever context is current.
bool is_default(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

/// A stream that is neither the primary context's nor a green one's of this GPU is left for the launch to refuse.
Partition partition_of(const Gpu& gpu, Stream stream) {
  const Driver& d = driver();
  const Partition whole{primary_context(gpu.index), 0, gpu.multiprocessors, largest_cluster(gpu.sm)};
  if (!d.stream_green_context.function) return whole;
  Context owner = nullptr;
  is_default(stream) ? d.current_context.function(&owner) : d.stream_context.function(stream, &owner);
  GreenContext green = nullptr;
  if (owner == whole.context || d.stream_green_context.function(stream, &green) != 0 || !green) return whole;

  Partition part = whole;
  d.context_of_green(&part.context, green);
  const ContextScope scope(part.context);
  int device = 0;
  d.context_device(&device);
  if (device != handle_of(gpu.index)) return whole;
  SmResource sms{};
  d.green_resource(green, &sms, SmResource::kType);
  d.context_id.function(part.context, &part.id);
  part.multiprocessors = int(sms.count);
  part.largest_cluster = lesser(whole.largest_cluster, int(sms.coscheduled > 0 ? sms.coscheduled : sms.count));
  return part;
}

std::atomic<int> pretended_sm = 0;

int sm_from_environment() {
  const char* const setting = std::getenv("FALCHION_AS_SM");
  const std::string_view value = setting ? setting : "";
  if (value.empty()) return 0;
  for (const int sm : {80, 86, 89}) {
    if (value == concat(sm)) return sm;
  }
  fail_at_run_time("FALCHION_AS_SM must be 80, 86 or 89, but is '", value, "'");
}

const Gpu& as_earlier(const Gpu& real, int sm) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, Gpu> earlier;
  Gpu copy = real;
  copy.sm = sm;
  copy.shared_bytes_per_cta = lesser(real.shared_bytes_per_cta, shared_bytes_per_cta(sm));
  copy.shared_bytes_per_sm -= real.shared_bytes_per_cta - copy.shared_bytes_per_cta;
  const std::scoped_lock lock(mutex);
  return earlier.try_emplace({real.index, sm}, std::move(copy)).first->second;
}

}  // namespace

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    int count = 0;
    driver().device_count(&count);
    if (count == 0) fail_at_run_time("the NVIDIA driver finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    std::vector<Gpu> found;
    found.reserve(count);
    for (int index = 0; index < count; ++index) found.push_back(describe(index));
    return found;
  }();
  return all;
}

const Gpu& gpu(int index) {
  if (size_t(index) >= gpus().size()) fail_at_run_time("there is no cuda:", index, " among ", gpus().size(), " GPUs");
  const Gpu& found = gpus()[index];
  if (found.sm < 80) {
    fail_at_run_time("Falchion needs sm_80 or later, but the ", found.name, " is sm_", found.sm,
                     ": use the CPU, or a later GPU");
  }
  static const int usual = sm_from_environment();
  const int pretended = pretended_sm.load(std::memory_order_relaxed);
  const int sm = pretended != 0 ? pretended : usual;
  return sm == 0 || sm >= found.sm ? found : as_earlier(found, sm);
}

void pretend_sm(int sm) { pretended_sm = sm; }

std::optional<int> find_sm(int index) {
  try {
    return size_t(index) < gpus().size() ? std::optional(gpus()[index].sm) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A context costs device memory, so only GPUs that get work get one. Threads that race here receive the same handle.
Context primary_context(int index) {
  static std::vector<std::atomic<Context>> contexts(gpus().size());
  Context context = contexts[index].load();
  if (!context) {
    driver().retain_primary_context(&context, handle_of(index));
    contexts[index].store(context);
  }
  return context;
}

ContextScope::ContextScope(Context context) {
  Context current = nullptr;
  driver().current_context(&current);
  if (current == context) return;
  driver().push_context(context);
  pushed_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver has loaded, and the raw entry does not throw
ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) driver().pop_context.function(&popped);
}

Queue::Queue(int device_index, Stream stream)
    : gpu_(cuda::gpu(device_index)),
      stream_(stream),
      partition_(partition_of(gpu_, stream)),
      scope_(is_default(stream) ? partition_.context : primary_context(device_index)) {}

void Queue::clear(void* data, int64_t bytes) const {
  if (bytes > 0) driver().fill_bytes(data, 0, bytes, stream_);
}

}  // namespace falchion::detail::cuda
