// The rules of the changes of representation, and the checked forms that both back ends start from.
#pragma once

#include <variant>

#include "common/formats/packing.hpp"
#include "common/params/quantize.hpp"
#include "core/check.hpp"
#include "falchion/operations.hpp"

namespace falchion::detail {

struct QuantizeProblem {
  QuantizeParams params;
  bool find_tensor_scale;

  /// A row of no width may still have a scale.
  [[nodiscard]] bool is_empty() const {
    return params.dense.count * params.quantized.blocks == 0 && !find_tensor_scale;
  }
};

using PackProblem = std::variant<PackParams, QuantizedCopy>;

/// One matrix of a stack. Its global scale goes as a column of numbers, unless it has none or that is in place.
struct PackExpertProblem {
  PackProblem matrix;
  std::optional<CopyParams> global_scale;
};

void check_dense_input(const Check& check, Argument x);
void check_dense_output(const Check& check, Argument out, const Dims& shape, Argument first);
/// A norm's weight or a layer's bias: a number for each column of `matrix`.
Rows per_column(const Check& check, std::string_view name, const std::optional<TensorSpan>& vector, Argument matrix,
                Argument first);

QuantizeProblem quantize_problem(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options);
QuantizeParams dequantize_problem(const QuantizedTensor& q, const TensorSpan& out);
PackProblem pack_problem(const QuantizedTensor& q, const PackedWeight& out, const PackOptions& options = {});
PackExpertProblem pack_expert_problem(const QuantizedTensor& q, const PackedWeight& out, int64_t expert,
                                      const PackOptions& options = {});
PackProblem unpack_problem(const PackedWeight& w, const QuantizedTensor& out);

/// Checks the type and shape of PackOptions::columns, for a tensor of this shape.
void check_columns(const Check& check, const Dims& shape, Format format, const TensorSpan& columns);
/// Checks their values, on the CPU. As with offsets, that waits until the problem runs.
void check_permutations(const Check& check, const TensorSpan& columns);

}  // namespace falchion::detail
