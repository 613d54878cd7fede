// The activations, in about ten instructions each: the tensor cores may be idle while they run.
#pragma once

#include "falchion/common/activation.hpp"
#include "ptx/math.cuh"

namespace falchion::detail::gemm {

inline constexpr float kLog2E = 1.44269504F;

/// x * sigmoid(t), given -t * log2(e).
FALCHION_DEVICE float gate_by(float x, float exponent) { return x * ptx::reciprocal(1 + ptx::exp2(exponent)); }

/// gelu(x) = relu(x) - |x| * Phi(-|x|), and a polynomial fits the logarithm of that tail. The error is below 6e-7.
FALCHION_DEVICE float gelu(float x) {
  constexpr float kFit[] = {-4.73307515e-4F, 7.08453388e-3F, -5.18272938e-2F,
                            -0.459992575F,   -1.15078777F,   -1.00003764F};
  const float distance = fminf(fabsf(x), 8);
  float log_tail = kFit[0];
  FALCHION_UNROLL
  for (int i = 1; i < 6; ++i) log_tail = fmaf(log_tail, distance, kFit[i]);
  return fmaf(-distance, ptx::exp2(log_tail), ptx::maximum(x, 0));
}

template <Activation A>
  requires(!is_gated(A))
FALCHION_DEVICE float activate(float x) {
  constexpr float kTanhSlope = -2 * 0.797884561F * kLog2E;
  if constexpr (A == Activation::kRelu) return ptx::maximum(x, 0);
  if constexpr (A == Activation::kGelu) return gelu(x);
  if constexpr (A == Activation::kGeluTanh) return gate_by(x, x * fmaf(x * x, 0.044715F * kTanhSlope, kTanhSlope));
  if constexpr (A == Activation::kSilu) return gate_by(x, x * -kLog2E);
  return x;
}

template <Activation A>
  requires(is_gated(A))
FALCHION_DEVICE float activate(float gate, float up, float limit) {
  if constexpr (A == Activation::kSwiglu) return activate<Activation::kSilu>(gate) * up;
  if constexpr (A == Activation::kGeglu) return activate<Activation::kGelu>(gate) * up;
  if constexpr (A == Activation::kGegluTanh) return activate<Activation::kGeluTanh>(gate) * up;
  gate = ptx::minimum(gate, limit);
  up = ptx::maximum(ptx::minimum(up, limit), -limit);
  return gate_by(gate, gate * (-kGptOssSlope * kLog2E)) * (up + 1);
}

}  // namespace falchion::detail::gemm
