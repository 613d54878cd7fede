#include "cuda/ops/gemm/portable/compute_type.hpp"

namespace falchion::detail::cuda {
namespace {

/// Numbers of at most `digits` significant bits that are multiples of 2^`finest` and below 2^`ceiling`.
struct NumberSet {
  int digits;
  int finest;
  int ceiling;

  [[nodiscard]] bool holds(const NumberSet& other) const {
    return other.digits <= digits && other.finest >= finest && other.ceiling <= ceiling;
  }

  /// What overflows FP32 does so in every compute type.
  NumberSet operator*(const NumberSet& other) const {
    return {digits + other.digits, finest + other.finest, lesser(ceiling + other.ceiling, 128)};
  }
};

constexpr NumberSet kTf32{11, -136, 128};

NumberSet numbers_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return {11, -24, 16};
    case DType::kBFloat16: return {8, -133, 128};
    case DType::kFloat8E4M3FN: return {4, -9, 9};
    case DType::kFloat8E5M2: return {3, -16, 16};
    case DType::kFloat8E8M0FNU: return {0, -127, 128};  // a power of two adds no digit to a product
    case DType::kFloat4E2M1FNx2: return {2, -1, 3};
    case DType::kUint8:
    case DType::kInt8: return {8, 0, 8};
    default: return {24, -149, 128};
  }
}

NumberSet numbers_of(const GemmOperand& operand) {
  if (operand.has_integer_format()) return numbers_of(operand.integers.value_type);
  const NumberSet elements = numbers_of(operand.data.dtype);
  return operand.scaled ? elements * numbers_of(operand.scale.dtype) : elements;
}

}  // namespace

ComputeType compute_type_for(const GemmProblem& problem) {
  const auto holds_both = [&](const NumberSet& set) {
    return set.holds(numbers_of(problem.a)) && set.holds(numbers_of(problem.b));
  };
  if (problem.accumulator == DType::kInt32) return ComputeType::kInt8;
  if (holds_both(numbers_of(DType::kBFloat16))) return ComputeType::kBFloat16;
  if (holds_both(numbers_of(DType::kFloat16))) return ComputeType::kFloat16;
  return holds_both(kTf32) ? ComputeType::kTf32 : ComputeType::kFloat32;
}

bool is_stored_type(ComputeType compute_type, DType dtype) {
  if (compute_type == ComputeType::kInt8) return is_integer(dtype);
  if (compute_type == ComputeType::kBFloat16) return dtype == DType::kBFloat16;
  return dtype == (compute_type == ComputeType::kFloat16 ? DType::kFloat16 : DType::kFloat32);
}

}  // namespace falchion::detail::cuda
