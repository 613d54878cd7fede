// The GPU's operators. Each picks a kernel for its problem and queues it.
#pragma once

#include <vector>

#include "core/gemm.hpp"
#include "core/moe.hpp"
#include "core/norm.hpp"
#include "core/problems.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

const Family<NormParams>& rms_norm_family();
const Family<QuantizeProblem>& quantize_family();
/// One that takes a problem is faster than those after it.
std::vector<const Family<GemmProblem>*> gemm_families();
const Family<GemmProblem>& hopper_gemm_family();
const Family<GemmProblem>& ampere_gemm_family();
const Family<GemmProblem>& portable_gemm_family();
/// The same families, which first gather the tokens if a weight has an order of columns. It is for start-up, on one
/// thread.
std::vector<const Family<GemmProblem>*> with_column_order(std::vector<const Family<GemmProblem>*> families);

/// For the weight's gradient. Without that no workspace is needed.
int64_t rms_norm_backward_workspace_bytes(const Rows& total, const Gpu& gpu);
void rms_norm_backward(const Queue& queue, NormBackwardParams params, void* workspace);

/// Sorts the tokens by expert, and runs the first product on them. There is at least one slot.
void route_and_multiply(const Queue& queue, const MoeParams& params, const AnyPlan& product);
void rescale_rows(const Queue& queue, const RescaleParams& params);
void combine_experts(const Queue& queue, const MoeParams& params);
/// Of those three, for any number of slots, but for the first product's own.
std::vector<KernelSource> moe_kernels(const MoeProblem& problem);

void clear_ungrouped_rows(const Queue& queue, const UngroupedRows& params);
KernelSource clear_ungrouped_rows_kernel();

void dequantize(const Queue& queue, const QuantizeParams& params);
KernelSource dequantize_kernel(const QuantizeParams& params);
void pack(const Queue& queue, const PackParams& params);
void unpack(const Queue& queue, const PackParams& params);
KernelSource pack_kernel(const Format& format);
void copy_quantized(const Queue& queue, const QuantizedCopy& params);
std::vector<KernelSource> copy_quantized_kernels(const QuantizedCopy& params);

/// Between rows of the same count, width and type.
void copy(const Queue& queue, const CopyParams& params);
KernelSource copy_kernel(const DType& dtype);

// Passes before a GEMM. `from` is not packed. Rows that they write hold all of its matrices, on a 16-byte pitch.

/// To BF16 or FP16: elements times their block's scale in NVFP4 and MX, and otherwise FP8 elements alone.
void widen(const Queue& queue, const GemmOperand& from, const Rows& to);
KernelSource widen_kernel(const GemmOperand& from, DType to);

/// From MX to FP8 codes, E5M2 if `from` is, and contiguous powers of two for each 128 columns. Needs sm_90.
void align_blocks(const Queue& queue, const GemmOperand& from, const Rows& codes, float* scales);
KernelSource align_kernel(const GemmOperand& from);

/// To contiguous FP32, with one for each block of each matrix.
void copy_scales(const Queue& queue, const GemmOperand& from, float* to);
KernelSource copy_scales_kernel(const GemmOperand& from);

// Kernels that between them cover each family's variants, for checks that need no GPU.
std::vector<KernelSource> catalog(int sm);  // all of those below
std::vector<KernelSource> rms_norm_catalog(int sm);
std::vector<KernelSource> quantize_catalog(int sm);
std::vector<KernelSource> moe_catalog();
std::vector<KernelSource> pack_catalog();
std::vector<KernelSource> prepare_catalog(int sm);
std::vector<KernelSource> column_order_catalog();
std::vector<KernelSource> hopper_gemm_catalog();
std::vector<KernelSource> ampere_gemm_catalog(int sm);
std::vector<KernelSource> portable_gemm_catalog();

}  // namespace falchion::detail::cuda
