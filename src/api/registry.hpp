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

/// Questions about a checked problem, which need no GPU and no memory behind its tensors.
///
/// A `target` is a compute capability such as 80. It stands in for the tensors' device, which need not exist.
template <class Problem>
class Dispatch {
 public:
  Dispatch(const Check& check, const Problem& problem, Device device)
      : check_(check), problem_(problem), device_(device) {}

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Device device() const { return device_; }

  /// Those that can run the problem, the fastest first.
  [[nodiscard]] std::vector<Operator<Problem>> ranked(std::optional<int> target) const;

  /// Why `op` cannot run on the device, or nothing.
  [[nodiscard]] std::optional<std::string> wrong_device(Operator<Problem> op, std::optional<int> target) const;
  /// That, or why it refuses the problem.
  [[nodiscard]] std::optional<std::string> obstacle(Operator<Problem> op, std::optional<int> target) const;

  /// With which `op` is fastest. It must not refuse the problem.
  [[nodiscard]] int64_t workspace_bytes(Operator<Problem> op) const;

  /// All that the best operator may launch on such a GPU, with any number of rows or SMs and any tuning file.
  [[nodiscard]] std::vector<cuda::KernelSource> kernels(int target) const;

  /// Returns the kernels' names.
  std::vector<std::string> compile(Operator<Problem> op, int target) const;

 private:
  [[nodiscard]] bool on_cpu() const { return device_.kind == Device::Kind::kCpu; }

  Check check_;
  const Problem& problem_;
  Device device_;
};

/// Plans problems for one stream, or for the CPU. It must outlive its plans.
class Launcher {
 public:
  Launcher(const Check& check, Device device, Stream stream) : check_(check) {
    if (device.kind != Device::Kind::kCpu) queue_.emplace(device.index, stream);
  }

  [[nodiscard]] const Check& check() const { return check_; }
  /// Null on the CPU.
  [[nodiscard]] const cuda::Queue* queue() const { return queue_ ? &*queue_ : nullptr; }

  /// The plan of `op`, which must be for this device, or else of the best operator. Throws if that refuses.
  template <class Problem>
  [[nodiscard]] cuda::AnyPlan plan(const Problem& problem, const cuda::Offer& offer = {},
                                   const Operator<Problem>* op = nullptr) const;

  /// As plan(), but if that needs a workspace and there is to be none, that of a slower operator which needs none.
  template <class Problem>
  [[nodiscard]] cuda::AnyPlan plan_or_fall_back(const Problem& problem, const cuda::Offer& offer,
                                                const Operator<Problem>* op = nullptr) const;

  /// Of the best operator's family: see Family::candidates().
  template <class Problem>
  [[nodiscard]] std::vector<cuda::AnyPlan> candidates(const Problem& problem, void* workspace) const;

  /// For the steps that the Operator API does not offer.
  template <class Params>
  void run(const Params& params, void (*on_cpu)(const Params&),
           void (*on_gpu)(const cuda::Queue&, const Params&)) const {
    queue_ ? on_gpu(*queue_, params) : on_cpu(params);
  }

 private:
  Check check_;
  std::optional<cuda::Queue> queue_;
};

inline int64_t bytes_in(const std::optional<TensorSpan>& workspace) {
  return workspace ? workspace->shape.product() * bytes_of(workspace->dtype) : 0;
}

inline cuda::Offer offer_of(const std::optional<TensorSpan>& workspace, bool can_grow) {
  return {workspace ? workspace->data : nullptr, bytes_in(workspace), can_grow};
}

inline void check_workspace_size(const Check& check, const std::optional<TensorSpan>& workspace, int64_t needed) {
  check.value(bytes_in(workspace) >= needed, "these arguments need a workspace of ", needed, " bytes, but it has ",
              bytes_in(workspace));
}

}  // namespace falchion::detail
