// The CPU's operators: plain threaded loops in FP32, which share no tiling with the GPU's.
#pragma once

#include "core/problems.hpp"

namespace falchion::detail::cpu {

void rms_norm(const NormParams& params);
void quantize(const QuantizeProblem& problem);
void dequantize(const QuantizeParams& params);
void pack(const PackParams& params);
void unpack(const PackParams& params);
void linear(const LinearProblem& problem);

}  // namespace falchion::detail::cpu
