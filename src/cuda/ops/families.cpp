// The one place that lists the kernels of every GPU generation.
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {

std::vector<const Family<GemmProblem>*> gemm_families() {
  return with_column_order({&hopper_gemm_family(), &ampere_gemm_family(), &portable_gemm_family()});
}

std::vector<KernelSource> catalog(int sm) {
  std::vector<KernelSource> sources = quantize_catalog(sm);
  const auto append = [&](const auto& more) { sources.insert(sources.end(), more.begin(), more.end()); };
  append(rms_norm_catalog(sm));
  append(moe_catalog());
  append(pack_catalog());
  append(prepare_catalog(sm));
  append(column_order_catalog());
  append(ampere_gemm_catalog(sm));
  append(portable_gemm_catalog());
  if (hopper_gemm_family().info().runs_on(sm)) append(hopper_gemm_catalog());
  return sources;
}

}  // namespace falchion::detail::cuda
