// The operations. Each runs where its tensors are: on the CPU it returns when done, and on a GPU it queues work on
// `stream`. All are thread-safe, allocate no device memory and can be captured in a CUDA graph.
//
// The *_workspace_bytes functions read no memory, and take tensors whose data is null as 256-byte aligned. Those that
// begin with max_ take tokens (M, K), and give the most that the first 1 to M of them need, which M itself may not.
#pragma once

#include <optional>
#include <variant>

#include "falchion/common/activation.hpp"
#include "falchion/quantized.hpp"
#include "falchion/tensor.hpp"

namespace falchion {

struct RmsNormOptions {
  std::optional<TensorSpan> weight = std::nullopt;  ///< FP32, FP16 or BF16, whatever x is
  float eps = 1e-6F;
  float weight_offset = 0;            ///< added to the weight, in FP32
  Rounding rounding = Rounding::kUp;  ///< of an MX result
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along the last axis. `out` may be `x` itself.
void rms_norm(const TensorSpan& x, const TensorSpan& out, const RmsNormOptions& options = {}, Stream stream = nullptr);

/// In one pass, the bytes that quantize() would make of that result. The format's scales must be local to a row, and a
/// global scale is an input.
void rms_norm(const TensorSpan& x, const QuantizedTensor& out, const RmsNormOptions& options = {},
              Stream stream = nullptr);

/// total = x + residual, rounded to the residual's type, and out = rms_norm(total), of x's type or quantized. A dense
/// result may take the very place of either input.
void add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const TensorSpan& out, const TensorSpan& total,
                  const RmsNormOptions& options = {}, Stream stream = nullptr);
void add_rms_norm(const TensorSpan& x, const TensorSpan& residual, const QuantizedTensor& out, const TensorSpan& total,
                  const RmsNormOptions& options = {}, Stream stream = nullptr);

/// What the backward pass of a norm writes.
struct NormGradients {
  TensorSpan x;
  std::optional<TensorSpan> residual = std::nullopt;  ///< the same values, in the residual's type
  std::optional<TensorSpan> weight = std::nullopt;    ///< FP32, FP16 or BF16
  /// For the weight's gradient: at least rms_norm_backward_workspace_bytes() contiguous bytes.
  std::optional<TensorSpan> workspace = std::nullopt;
};

/// `input` is what was normalised: x, or the total. Zero on the CPU.
int64_t rms_norm_backward_workspace_bytes(const TensorSpan& input);

/// `d_out` is the gradient of the result, and `options` are those of the forward pass.
void rms_norm_backward(const TensorSpan& x, const TensorSpan& d_out, const NormGradients& gradients,
                       const RmsNormOptions& options = {}, Stream stream = nullptr);

/// `d_total` is what reached the total by other paths than the norm, if anything.
void add_rms_norm_backward(const TensorSpan& total, const TensorSpan& d_out, const std::optional<TensorSpan>& d_total,
                           const NormGradients& gradients, const RmsNormOptions& options = {}, Stream stream = nullptr);

struct QuantizeOptions {
  Rounding rounding = Rounding::kUp;
  /// Whether out.global_scale, if there is one, is an input. Otherwise it is set from the largest magnitude in x.
  bool global_scale_given = false;
};

/// For an integer format, out.zero_point decides: without it the codes are symmetric.
void quantize(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options = {},
              Stream stream = nullptr);

void dequantize(const QuantizedTensor& q, const TensorSpan& out, Stream stream = nullptr);

/// Fills `buffer`: packed_bytes() contiguous bytes, 16-byte aligned. The result refers to it and to q.global_scale.
PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, Stream stream = nullptr);
PackedWeight pack(const QuantizedTensor& q, const TensorSpan& buffer, const PackOptions& options,
                  Stream stream = nullptr);

/// Packs one matrix (N, K) as `out[expert]` of a stack (G, N, K), so that loading never holds more than that unpacked.
/// If q has a global scale, it is copied into out.global_scale, which is then (G,) or, for one to a row, (G, N).
void pack(const QuantizedTensor& q, const PackedWeight& out, int64_t expert, Stream stream = nullptr);
void pack(const QuantizedTensor& q, const PackedWeight& out, int64_t expert, const PackOptions& options,
          Stream stream = nullptr);

/// Writes the codes and scales that `w` was packed from. out.global_scale is not touched. FP32 scales are written
/// as FP32, and matrices may share one only if they did when they were packed. An integer weight's scales are
/// written in their own type, with its zero points.
void unpack(const PackedWeight& w, const QuantizedTensor& out, Stream stream = nullptr);

/// Either side of linear(). A dense one is FP32, FP16 or BF16.
using Operand = std::variant<TensorSpan, QuantizedTensor, PackedWeight>;

/// What a norm or linear() writes.
using Result = std::variant<TensorSpan, QuantizedTensor>;

enum class Precision : uint8_t {
  kExact,  ///< every operand enters the tensor cores with its true value
  kFast,   ///< a GPU may move MX blocks onto one exponent for each 128, and round FP32 to TF32
  kFp8,    ///< a GPU may round 16-bit tokens and quantized weights to FP8, wherever that is faster
};

struct LinearOptions {
  std::optional<TensorSpan> bias = std::nullopt;       ///< FP32, FP16 or BF16
  std::optional<TensorSpan> workspace = std::nullopt;  ///< as many contiguous bytes as *_workspace_bytes() says
  Activation activation = Activation::kNone;
  Precision precision = Precision::kExact;
  bool batch_invariant = false;       ///< a row's bits do not depend on the other rows, or on how many there are
  Rounding rounding = Rounding::kUp;  ///< of an MX result
};

/// Zero on the CPU. For a packed weight with a dense x and out that have ordinary strides and alignment, it only makes
/// room for partial sums, and linear() is still right without it, unless the weight has an order of columns.
int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& out,
                               const LinearOptions& options = {});
int64_t linear_workspace_bytes(const Operand& x, const Operand& w, const QuantizedTensor& out,
                               const LinearOptions& options = {});
int64_t max_linear_workspace_bytes(const Operand& x, const Operand& w, const Result& out,
                                   const LinearOptions& options = {});

/// out = activation(x @ w.T + bias), for x (..., K), w (N, K) and out (..., N), or (..., N/2) if the activation is
/// gated.
void linear(const Operand& x, const Operand& w, const TensorSpan& out, const LinearOptions& options = {},
            Stream stream = nullptr);

/// The bytes that quantize() would make of that result in x's type, or in BF16 where x is quantized. The format's
/// scales must be local to a row, and a global scale is an input.
void linear(const Operand& x, const Operand& w, const QuantizedTensor& out, const LinearOptions& options = {},
            Stream stream = nullptr);

/// It does not read the offsets.
int64_t grouped_linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& offsets,
                                       const TensorSpan& out, const LinearOptions& options = {});
int64_t max_grouped_linear_workspace_bytes(const Operand& x, const Operand& w, const TensorSpan& offsets,
                                           const TensorSpan& out, const LinearOptions& options = {});

/// linear() for x (M, K) and w (G, N, K), where w[g] takes the rows from offsets[g - 1], or 0, up to offsets[g]. Rows
/// of `out` after the last offset are not written. The offsets are int32, and the bias is (N,) or (G, N).
///
/// Offsets that decrease or leave [0, M] are an error on the CPU. A GPU raises each to those before it, and cuts it to
/// M.
void grouped_linear(const Operand& x, const Operand& w, const TensorSpan& offsets, const TensorSpan& out,
                    const LinearOptions& options = {}, Stream stream = nullptr);

struct MoeOptions {
  Activation activation = Activation::kSwiglu;
  std::optional<TensorSpan> gate_up_bias = std::nullopt;  ///< each as in grouped_linear()
  std::optional<TensorSpan> down_bias = std::nullopt;
  std::optional<TensorSpan> workspace = std::nullopt;  ///< at least moe_workspace_bytes() contiguous bytes
  Precision precision = Precision::kExact;
  float swiglu_limit = detail::kGptOssLimit;  ///< where kGptOssSwiglu clamps. It may be infinite
  bool weights_on_input = false;              ///< a routing weight multiplies the expert's input, and not its result
  bool batch_invariant = false;
};

/// Zero on the CPU. It does not read the ids.
int64_t moe_workspace_bytes(const TensorSpan& x, const Operand& gate_up, const Operand& down,
                            const TensorSpan& expert_ids, const TensorSpan& expert_weights, const TensorSpan& out,
                            const MoeOptions& options = {});
int64_t max_moe_workspace_bytes(const TensorSpan& x, const Operand& gate_up, const Operand& down,
                                const TensorSpan& expert_ids, const TensorSpan& expert_weights, const TensorSpan& out,
                                const MoeOptions& options = {});

/// A mixture of experts: each row of x (..., K) goes through gate_up[e], the activation and down[e] for every e in its
/// row of expert_ids (..., top_k), and `out` is the sum of those results times expert_weights (..., top_k). Both
/// projections and the sum are rounded to x's type, but in FP16 the projections keep FP32's range.
///
/// Ids are int32 or int64, and one that names no expert, such as -1, is skipped.
void moe(const TensorSpan& x, const Operand& gate_up, const Operand& down, const TensorSpan& expert_ids,
         const TensorSpan& expert_weights, const TensorSpan& out, const MoeOptions& options = {},
         Stream stream = nullptr);

}  // namespace falchion
