// The CPU's operators: plain threaded loops, which share no tiling with the GPU's.
#pragma once

#include "core/gemm.hpp"
#include "core/moe.hpp"
#include "core/norm.hpp"
#include "core/problems.hpp"

namespace falchion::detail::cpu {

void rms_norm(const NormParams& params);
void rms_norm_backward(const NormBackwardParams& params);
void quantize(const QuantizeProblem& problem);
void dequantize(const QuantizeParams& params);
void pack(const PackParams& params);
void unpack(const PackParams& params);
void copy_quantized(const QuantizedCopy& params);
/// Between rows of the same count, width and type.
void copy(const CopyParams& params);
void quantize_integers(const QuantizeParams& params);
void dequantize_integers(const QuantizeParams& params);
void gemm(const GemmProblem& problem);
/// gemm(), after gathering the tokens if the weight has an order of columns.
void gemm_in_order(const GemmProblem& problem);
void route_tokens(const MoeParams& params);
void rescale_rows(const RescaleParams& params);
void combine_experts(const MoeParams& params);
void clear_ungrouped_rows(const UngroupedRows& params);

}  // namespace falchion::detail::cpu
