// Plans on a stand-in for a GPU. No tensor has memory.
#include <gtest/gtest.h>

#include "core/linear.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

GemmProblem product(int64_t m, int64_t n, int64_t k, DType x, DType w) {
  const auto tensor = [](uintptr_t place, DType dtype, const Dims& shape) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return TensorSpan::contiguous(reinterpret_cast<void*>(place << 40), dtype, shape, Device::cuda());
  };
  return linear_problem(tensor(1, x, {m, k}), tensor(2, w, {n, k}), tensor(3, x, {m, n}), {});
}

TEST(Family, StreamKIsPlannedOnlyWhereTheOfferAllowsIt) {
  const GemmProblem problem = product(768, 3072, 16384, DType::kBFloat16, DType::kBFloat16);
  const auto plan = [&](const Offer& offer) {
    return hopper_gemm_family().plan(problem, Machine(90), offer, kBestTile).plan;
  };
  const AnyPlan fastest = plan({.can_grow = true});
  const int64_t bytes = fastest->workspace_bytes();
  ASSERT_GT(bytes, 0);
  EXPECT_NE(fastest->summary().name.find("_streamed"), std::string::npos);
  EXPECT_EQ(plan({.bytes = bytes})->summary().name, fastest->summary().name);
  EXPECT_EQ(plan({.bytes = bytes - 1})->workspace_bytes(), 0);
}

TEST(Family, ARefusalNamesValues) {
  const GemmProblem problem = product(8, 8, 8, DType::kFloat32, DType::kFloat16);
  const auto refusal = hopper_gemm_family().plan(problem, Machine(90), {}, kBestTile).refusal;
  ASSERT_NE(refusal, nullptr);
  EXPECT_EQ(refusal(problem), "float32 multiplies only float32, but A is float32 and B is float16");
  EXPECT_EQ(portable_gemm_family().plan(problem, Machine(90), {}, kBestTile).refusal, nullptr);
}

TEST(WorkspaceParts, TheRestOfAnOfferIsWhatStillFits) {
  for (int64_t offered = 768; offered < 2000; ++offered) {
    WorkspaceParts parts(nullptr);
    parts.take(300);
    parts.take(parts.rest_of({.bytes = offered}).bytes);
    ASSERT_LE(parts.bytes_needed(), offered);
    parts.take(1);
    ASSERT_GT(parts.bytes_needed(), offered);
  }
}

}  // namespace
}  // namespace falchion::detail::cuda
