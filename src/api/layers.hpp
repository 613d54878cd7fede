// Runs the layers that are built on matrix products, each product with the best operator for it.
#pragma once

#include "core/linear.hpp"
#include "core/moe.hpp"

namespace falchion::detail {

/// The operation whose layer it is, and where it runs. A Problem is a GemmProblem, a QuantizedLinearProblem or a
/// MoeProblem.
struct LayerCall {
  Check check;
  Device device;

  /// With which it is fastest. Zero on the CPU, where run() allocates what it needs.
  template <class Problem>
  [[nodiscard]] int64_t workspace_bytes(const Problem& problem) const;

  /// As fast as the workspace allows. Throws if it is too small for any plan.
  template <class Problem>
  void run(const Problem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const;

  /// Runs the fastest plan and returns 0, or else returns the size of the workspace that this needs.
  template <class Problem>
  int64_t run_or_ask(const Problem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const;

  void run(const UngroupedRows& rows, Stream stream) const;
};

}  // namespace falchion::detail
