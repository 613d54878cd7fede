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

  /// What overflows FP32 does so on every route.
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

NumberSet numbers_of(const Factor& factor) {
  const NumberSet elements = numbers_of(factor.data.dtype);
  return factor.scaled ? elements * numbers_of(factor.scale.dtype) : elements;
}

}  // namespace

Route route_for(const GemmProblem& problem) {
  const auto holds_both = [&](const NumberSet& set) {
    return set.holds(numbers_of(problem.a)) && set.holds(numbers_of(problem.b));
  };
  if (problem.accumulator == DType::kInt32) return Route::kInt8;
  if (holds_both(numbers_of(DType::kBFloat16))) return Route::kBFloat16;
  if (holds_both(numbers_of(DType::kFloat16))) return Route::kFloat16;
  return holds_both(kTf32) ? Route::kTf32 : Route::kFloat32;
}

bool is_stored_type(Route route, DType dtype) {
  if (route == Route::kInt8) return is_integer(dtype);
  if (route == Route::kBFloat16) return dtype == DType::kBFloat16;
  return dtype == (route == Route::kFloat16 ? DType::kFloat16 : DType::kFloat32);
}

}  // namespace falchion::detail::cuda
