// What a linear layer does to its result after the bias, in FP32.
#pragma once

#include "falchion/common/base.hpp"

namespace falchion {

/// The gated ones read even columns as gate and odd ones as up, and halve the width.
enum class Activation : uint8_t {
  kNone,
  kRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  kSwiglu,        ///< silu(gate) * up
  kGptOssSwiglu,  ///< g * sigmoid(1.702 g) * (u + 1), with g = min(gate, 7) and u = clamp(up, -7, 7)
  kGeglu,         ///< gelu(gate) * up
  kGegluTanh,     ///< the same with GELU's tanh approximation
};

namespace detail {

/// By the enumerators' numbers.
inline constexpr const char* kActivationNames[] = {"none",   "relu",           "gelu",  "gelu_tanh", "silu",
                                                   "swiglu", "gpt_oss_swiglu", "geglu", "geglu_tanh"};

inline constexpr float kGptOssLimit = 7;
inline constexpr float kGptOssSlope = 1.702F;

FALCHION_HOST_DEVICE constexpr bool is_gated(Activation activation) { return activation >= Activation::kSwiglu; }

}  // namespace detail
}  // namespace falchion
