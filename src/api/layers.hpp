// Runs the layers that are built on matrix products, each product with the best operator for it.
#pragma once

#include "core/linear.hpp"
#include "core/moe.hpp"

namespace falchion::detail {

/// The operation whose layer it is, and where it runs.
struct LayerCall {
  Check check;
  Device device;
  bool may_stream = true;  ///< whether workspaces make room for stream-K's sums

  /// Zero on the CPU, where run() allocates what it needs.
  [[nodiscard]] int64_t workspace_bytes(const GemmProblem& problem) const;
  [[nodiscard]] int64_t workspace_bytes(QuantizedLinearProblem problem) const;
  [[nodiscard]] int64_t workspace_bytes(MoeProblem problem) const;

  void run(const GemmProblem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const;
  void run(QuantizedLinearProblem problem, const std::optional<TensorSpan>& workspace, Stream stream) const;
  void run(MoeProblem problem, const std::optional<TensorSpan>& workspace, Stream stream) const;

  /// Runs and returns 0, or else returns workspace_bytes() if that is more than it was given.
  int64_t run_or_ask(const GemmProblem& problem, const std::optional<TensorSpan>& workspace, Stream stream) const;

  void run(const UngroupedRows& rows, Stream stream) const;
};

}  // namespace falchion::detail
