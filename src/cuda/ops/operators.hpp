// The GPU's operators. Each picks a kernel for its problem and queues it.
#pragma once

#include <vector>

#include "core/problems.hpp"
#include "cuda/ops/gemm_plan.hpp"
#include "cuda/runtime/kernel.hpp"

namespace falchion::detail::cuda {

void rms_norm(const Queue& queue, const NormParams& params);
std::string rms_norm_kernel_name(const Queue& queue, const NormParams& params);

void quantize(const Queue& queue, const QuantizeProblem& problem);
void dequantize(const Queue& queue, const QuantizeParams& params);
void pack(const Queue& queue, const PackParams& params);
void unpack(const Queue& queue, const PackParams& params);
/// Between floating-point rows of the same count and width. An absent source reads as zeros.
void copy(const Queue& queue, const CopyParams& params);

int64_t linear_workspace_bytes(const LinearProblem& problem);
/// Every way to run the problem, the cost model's choice first.
std::vector<GemmPlan> linear_plans(const Queue& queue, const LinearProblem& problem);
/// `plan` is one of linear_plans(), or null for the first of them.
void linear(const Queue& queue, const LinearProblem& problem, void* workspace, const GemmPlan* plan = nullptr);

// Kernels that between them cover each family's variants, for checks that need no GPU.
std::vector<KernelSource> rms_norm_catalog(bool clusters);
std::vector<KernelSource> quantize_catalog();
std::vector<KernelSource> gemm_catalog();

}  // namespace falchion::detail::cuda
