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
void gemm(const GemmProblem& problem);
void route_tokens(const MoeParams& params);
void rescale_rows(const RescaleParams& params);
void combine_experts(const MoeParams& params);
void clear_ungrouped_rows(const UngroupedRows& params);

}  // namespace falchion::detail::cpu
