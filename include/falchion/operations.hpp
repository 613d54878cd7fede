// The operations. Each runs where its tensors are: on the CPU it returns when done, and on a GPU it queues work on
// `stream`. All are thread-safe, allocate no device memory and can be captured in a CUDA graph.
#pragma once

#include <optional>
#include <variant>

#include "falchion/quantized.hpp"
#include "falchion/tensor.hpp"

namespace falchion {

struct RmsNormOptions {
  std::optional<TensorSpan> weight = std::nullopt;  ///< FP32, FP16 or BF16, whatever x is
  float eps = 1e-6F;
  float weight_offset = 0;  ///< added to the weight, in FP32
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along the last axis. `out` may be `x` itself.
void rms_norm(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options = {}, Stream stream = nullptr);

struct QuantizeOptions {
  Rounding rounding = Rounding::kUp;
  /// Whether out.global_scale, if there is one, is an input. Otherwise it is set from the largest magnitude in x.
  bool global_scale_given = false;
};

void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options = {},
              Stream stream = nullptr);

void dequantize(const QuantizedTensor& q, const TensorSpan& out, Stream stream = nullptr);

/// Fills `buffer`: packed_bytes() contiguous bytes, 16-byte aligned. The result refers to it and to q.global_scale.
PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, Stream stream = nullptr);

/// Writes the codes and scales that `w` was packed from. out.global_scale is not touched.
void unpack(const PackedWeight& w, const QuantizedTensor& out, Stream stream = nullptr);

/// Either side of linear(). A dense one is FP32, FP16 or BF16.
using Operand = std::variant<TensorSpan, QuantizedTensor, PackedWeight>;

struct LinearOptions {
  std::optional<TensorSpan> bias = std::nullopt;       ///< FP32, FP16 or BF16
  std::optional<TensorSpan> workspace = std::nullopt;  ///< at least linear_workspace_bytes() contiguous bytes
};

/// Zero on the CPU, and for a packed weight with an x and out that have ordinary strides and alignment.
int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& out,
                               const LinearOptions& options = {});

/// out = x @ w.T + bias, for x (..., K), w (N, K) and out (..., N).
void linear(const Operand& x, const Operand& w, const TensorSpan& out, const LinearOptions& options = {},
            Stream stream = nullptr);

}  // namespace falchion
