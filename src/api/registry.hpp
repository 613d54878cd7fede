// The registry of operators. The plain functions run the best one for a call, and the Operator API lists them all.
#pragma once

#include <optional>
#include <span>

#include "cuda/ops/operators.hpp"

namespace falchion::detail {

template <class Problem>
struct Operator {
  const cuda::Family<Problem>* family;  ///< null for the CPU's
  int tile;

  bool operator==(const Operator&) const = default;

  [[nodiscard]] std::string name() const;
};

/// A family that takes a problem is faster than those after it.
template <class Problem>
std::span<const Operator<Problem>> registered_operators();

/// A checked problem and the device of its tensors, so that asking about a call and running it check it once.
///
/// A `target` is a compute capability such as 90. It stands in for the tensors' device, which need not exist.
template <class Problem>
class Dispatch {
 public:
  Dispatch(const Check& check, const Problem& problem, Device device)
      : check_(check), problem_(problem), device_(device) {}

  /// Throws if no operator can run the problem.
  [[nodiscard]] Operator<Problem> best() const;

  /// Those that can run the problem, the fastest first.
  [[nodiscard]] std::vector<Operator<Problem>> ranked(std::optional<int> target) const;

  /// Why `op` cannot run the problem, or nothing.
  [[nodiscard]] std::optional<std::string> obstacle(Operator<Problem> op, std::optional<int> target) const;

  [[nodiscard]] int64_t workspace_bytes(Operator<Problem> op) const;

  /// All that best() may launch on such a GPU, with any number of rows, any number of SMs and any tuning file.
  [[nodiscard]] std::vector<cuda::KernelSource> kernels(int target) const;

  /// Returns the kernels' names.
  std::vector<std::string> compile(Operator<Problem> op, int target) const;

  /// There must be no obstacle. If `op` needs a workspace and none is given, a slower operator that needs none runs.
  void run(Operator<Problem> op, const std::optional<TensorSpan>& workspace, Stream stream) const;

  /// As run(), with a workspace that is known to be large enough.
  void launch(Operator<Problem> op, void* workspace, Stream stream) const;

 private:
  [[nodiscard]] bool on_cpu() const { return device_.kind == Device::Kind::kCpu; }

  [[nodiscard]] Operator<Problem> best_on(int sm) const;
  [[nodiscard]] Operator<Problem> without_workspace(Operator<Problem> op) const;

  Check check_;
  const Problem& problem_;
  Device device_;
};

inline int64_t bytes_in(const std::optional<TensorSpan>& workspace) {
  return workspace ? workspace->shape.product() * bytes_of(workspace->dtype) : 0;
}

inline void check_workspace_size(const Check& check, const std::optional<TensorSpan>& workspace, int64_t needed) {
  check.value(bytes_in(workspace) >= needed, "these arguments need a workspace of ", needed, " bytes, but it has ",
              bytes_in(workspace));
}

}  // namespace falchion::detail
