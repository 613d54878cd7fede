// What an engine settles before its first request: the device, the cache of kernels, and the kernels themselves.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "falchion/operations.hpp"

namespace falchion {

/// Why operations cannot run on a device, or nothing if they can. A GPU needs a driver, sm_80 or later, and an NVRTC
/// that knows it, unless FALCHION_NO_COMPILE is set.
std::optional<std::string> why_unsupported(Device device);
inline bool is_supported(Device device) { return !why_unsupported(device); }

/// Where compiled kernels and the tuning file are kept. It is empty if there is no such place.
std::filesystem::path cache_folder();

/// For the whole process, in place of FALCHION_CACHE_DIR; an empty path undoes that. Call it before the first operation
/// on a GPU, which reads the tuning file.
void set_cache_folder(const std::filesystem::path& folder);

/// The kernels that some calls may launch with any number of tokens, to build before they are needed.
///
/// Each function takes the arguments of the operation of its name, checks them and runs nothing. Tensors need no data.
class KernelSet {
 public:
  /// For the CPU it stays empty.
  explicit KernelSet(Device device);
  /// For a compute capability such as 90. That needs no GPU, and the tensors' device does not count.
  explicit KernelSet(int sm);

  KernelSet(KernelSet&&) noexcept;
  KernelSet& operator=(KernelSet&&) noexcept;
  ~KernelSet();

  void rms_norm(const TensorSpan& x, const Result& out, const RmsNormOptions& options = {});
  void add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const Result& out, const TensorSpan& total,
                    const RmsNormOptions& options = {});
  void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options = {});
  void linear(const Operand& x, const Operand& w, const Result& out, const LinearOptions& options = {});
  void grouped_linear(const Operand& x, const Operand& w, const TensorSpan& offsets, const TensorSpan& out,
                      const LinearOptions& options = {});
  void moe(const TensorSpan& x, const Operand& gate_up, const Operand& down, const TensorSpan& expert_ids,
           const TensorSpan& expert_weights, const TensorSpan& out, const MoeOptions& options = {});

  /// As profilers show them.
  [[nodiscard]] std::vector<std::string> names() const;

  /// Compiles those that the cache folder lacks, on so many threads or else on every core, and keeps all of them in
  /// memory. Those calls then need neither the compiler nor the disk.
  void build(int threads = 0) const;

 private:
  struct Kernels;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace falchion
