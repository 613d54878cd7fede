#include "falchion/runtime.hpp"

#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "api/kernels.hpp"
#include "core/placeholders.hpp"
#include "core/process.hpp"
#include "cuda/runtime/disk_cache.hpp"

namespace falchion {

using detail::Check;
using detail::cuda::KernelSource;

std::optional<std::string> why_unsupported(Device device) {
  if (device.kind == Device::Kind::kCpu) return std::nullopt;
  try {
    const int sm = detail::cuda::gpu(device.index).real_sm;
    if (!detail::cuda::compiling_is_forbidden()) detail::cuda::require_compiler_for(sm);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::filesystem::path cache_folder() { return detail::cuda::DiskCache::default_folder(); }

void set_cache_folder(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::path whole = folder.empty() ? folder : std::filesystem::absolute(folder, error);
  const Check check("set_cache_folder");
  check.value(!error, folder, " has no absolute path: ", error.message());
  check.value(!std::filesystem::exists(whole, error) || std::filesystem::is_directory(whole, error), whole,
              " is not a folder");
  detail::cuda::DiskCache::set_default_folder(whole);
}

struct KernelSet::Kernels {
  std::optional<int> sm;                        ///< none for the CPU
  std::map<std::string, KernelSource> by_call;  ///< kernels that differ may share a name

  template <class Problem>
  void add(const Check& check, const Problem& problem) {
    if (!sm) return;
    const detail::DefaultFloatMode mode;
    for (const KernelSource& source : detail::kernels_of(check, problem, *sm)) {
      by_call.try_emplace(detail::concat(source.name, ' ', source.function, ' ', source.threads), source);
    }
  }

  void add_norm(detail::NormTensors tensors, const Result& out, const RmsNormOptions& options) {
    tensors.out = std::get_if<TensorSpan>(&out);
    tensors.quantized = std::get_if<QuantizedTensor>(&out);
    add(tensors.check(), detail::norm_problem(tensors, options));
  }
};

KernelSet::KernelSet(Device device) : kernels_(std::make_unique<Kernels>()) {
  if (device.kind != Device::Kind::kCpu) kernels_->sm = detail::cuda::gpu(device.index).sm;
}

KernelSet::KernelSet(int sm) : kernels_(std::make_unique<Kernels>()) { kernels_->sm = sm; }

KernelSet::KernelSet(KernelSet&&) noexcept = default;
KernelSet& KernelSet::operator=(KernelSet&&) noexcept = default;
KernelSet::~KernelSet() = default;

void KernelSet::rms_norm(const TensorSpan& x, const Result& out, const RmsNormOptions& options) {
  detail::Placeholders place;
  kernels_->add_norm({place(x)}, place(out), place(options));
}

void KernelSet::add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const Result& out,
                             const TensorSpan& total, const RmsNormOptions& options) {
  detail::Placeholders place;
  const TensorSpan before = place(residual);
  const TensorSpan after = place(total);
  kernels_->add_norm({.x = place(x), .residual = &before, .total = &after}, place(out), place(options));
}

void KernelSet::quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options) {
  detail::Placeholders place;
  kernels_->add(Check("quantize"), detail::quantize_problem(place(x), place(out), options));
}

void KernelSet::linear(const Operand& x, const Operand& w, const Result& out, const LinearOptions& options) {
  detail::Placeholders place;
  const auto add = [&](const auto& held) {
    kernels_->add(Check("linear"), detail::linear_problem(place(x), place(w), place(held), place(options)));
  };
  std::visit(add, out);
}

void KernelSet::grouped_linear(const Operand& x, const Operand& w, const TensorSpan& offsets, const TensorSpan& out,
                               const LinearOptions& options) {
  detail::Placeholders place;
  kernels_->add(Check("grouped_linear"),
                detail::grouped_linear_problem(place(x), place(w), place(offsets), place(out), place(options)));
}

void KernelSet::moe(const TensorSpan& x, const Operand& gate_up, const Operand& down, const TensorSpan& expert_ids,
                    const TensorSpan& expert_weights, const TensorSpan& out, const MoeOptions& options) {
  detail::Placeholders place;
  kernels_->add(Check("moe"), detail::moe_problem({place(x), place(gate_up), place(down), place(expert_ids),
                                                   place(expert_weights), place(out)},
                                                  place(options)));
}

std::vector<std::string> KernelSet::names() const {
  std::vector<std::string> names;
  names.reserve(kernels_->by_call.size());
  for (const auto& [call, source] : kernels_->by_call) names.push_back(source.name);
  return names;
}

void KernelSet::build(int threads) const {
  Check("KernelSet").value(threads >= 0, "threads must not be negative, but is ", threads);
  if (!kernels_->sm) return;
  std::vector<const KernelSource*> sources;
  sources.reserve(kernels_->by_call.size());
  for (const auto& [call, source] : kernels_->by_call) sources.push_back(&source);

  std::atomic<size_t> next = 0;
  const auto work = [&, sm = *kernels_->sm] {
    const detail::DefaultFloatMode mode;
    for (size_t i = next++; i < sources.size(); i = next++) detail::cuda::precompile(*sources[i], sm);
  };
  const size_t count = detail::lesser(sources.size(), threads > 0 ? threads : std::thread::hardware_concurrency());
  std::vector<std::future<void>> others;  // each waits for its thread, even when another's error is on its way out
  for (size_t i = 1; i < count; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace falchion
