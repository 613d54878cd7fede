#include "cuda/ops/gemm/sm90/operand_plan.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace falchion::detail::cuda {
namespace {

using enum DType;

// Tokens that must be widened and weights that must be packed do not fit in the workspace together.
TEST(OperandPlan, EachTokenKeepsItsScalesInItsPass) {
  constexpr int kM = 1000;
  constexpr int kN = 64;
  constexpr int kK = 256;
  std::vector<std::vector<float>> memory;
  const auto tensor = [&](DType dtype, const Dims& shape) {
    return TensorSpan::contiguous(memory.emplace_back(shape.product()).data(), dtype, shape);
  };
  const QuantizedTensor w{tensor(kUint8, {kN, kK / 2}), tensor(kUint8, {kN, kK / 16}), Format::kNvfp4};
  for (const int64_t block_rows : {1, 128, kM}) {
    for (const bool swizzled : {false, true}) {
      const Dims block{block_rows, 128};
      const int64_t scales = scale_count(Check("test"), {kM, kK}, block, swizzled);
      const ScaledSpan x{tensor(kFloat8E4M3FN, {kM, kK}), tensor(kFloat32, {scales}), block, swizzled};
      const GemmProblem whole = gemm_problem(x, w, tensor(kBFloat16, {kM, kN}), {.accumulator = kFloat32});
      ASSERT_EQ(hopper_refusal(whole), nullptr);
      const auto tokens = int(OperandPlan(whole).tokens_per_pass);
      ASSERT_TRUE(tokens < kM || (swizzled && block_rows > 1));
      for (int token = 0; token < kM; ++token) {
        const int first = token / tokens * tokens;
        const GemmProblem pass = some_tokens(whole, first, lesser(tokens, kM - first));
        ASSERT_EQ(static_cast<const void*>(OperandMatrix(pass.a, 0).scales(token - first)),
                  OperandMatrix(whole.a, 0).scales(token))
            << "token " << token << " in blocks of " << block_rows << (swizzled ? ", swizzled" : "");
      }
    }
  }
}

}  // namespace
}  // namespace falchion::detail::cuda
