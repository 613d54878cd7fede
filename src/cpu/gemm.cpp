// A slab of a's rows at a time: its sums, from the vector kernels or the plain loops, and then all that follows them.
#include "cpu/activate.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/operators.hpp"
#include "cpu/plain_product.hpp"
#include "cpu/vector/product.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr int kSlabRows = 384;

/// A product that is not grouped is one group of all its rows.
int end_of_group(const GemmProblem& problem, int64_t group) {
  return problem.groups ? problem.groups->ends[group * problem.groups->stride] : int(problem.m());
}

template <class Product>
void gemm_with(const GemmProblem& problem) {
  const int most_rows = int(lesser(problem.m(), kSlabRows));
  Product product(problem, most_rows);
  Matrix<Word> sums(most_rows, round_up(problem.n(), kGroupRows));
  EpilogueInterpreter epilogue(problem);
  const int m = end_of_group(problem, problem.b.matrices - 1);
  for (int64_t batch = 0; batch < problem.batches(); ++batch) {
    const OperandMatrix a(problem.a, batch);
    int64_t group = 0;
    for (int first = 0; first < m; first += kSlabRows) {
      const int rows = lesser(m - first, kSlabRows);
      product.load(a, {first, first + rows});
      for (int top = 0; top < rows;) {
        while (end_of_group(problem, group) <= first + top) ++group;
        const int bottom = lesser(end_of_group(problem, group) - first, rows);
        const OperandMatrix b(problem.b, problem.groups ? group : batch);
        product.multiply({top, bottom}, b, sums);
        activate(problem, a, b, {sums[top], sums.width(), bottom - top, first + top, group});
        top = bottom;
      }
      epilogue.take(batch * problem.m() + first, rows, sums[0], sums.width());
    }
  }
  epilogue.finish();
}

}  // namespace

void gemm(const GemmProblem& problem) {
  if (problem.groups) check_offsets(Check("grouped_gemm"), *problem.groups);
  if (problem.accumulator == DType::kInt32) return gemm_with<PlainProduct<uint32_t>>(problem);
  if (vector_kernel_for(problem).multiply) return gemm_with<VectorProduct>(problem);
  gemm_with<PlainProduct<float>>(problem);
}

}  // namespace falchion::detail::cpu
