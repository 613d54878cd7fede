#include "core/placeholders.hpp"

namespace falchion::detail {
namespace {

/// A scale that every row shares stays as it is.
void cut_unless_shared(TensorSpan& scale, int64_t rows) {
  if (scale.shape.size() > 0 && scale.shape[0] > 1) scale.shape[0] = rows;
}

}  // namespace

TensorSpan Placeholders::operator()(TensorSpan tensor) {
  constexpr uint64_t kFirst = uint64_t{1} << 62;
  constexpr uint64_t kSpacing = uint64_t{1} << 52;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only checks of overlap and alignment see it
  if (!tensor.data) tensor.data = reinterpret_cast<void*>(kFirst + ++count_ * kSpacing);
  return tensor;
}

std::optional<TensorSpan> Placeholders::operator()(const std::optional<TensorSpan>& tensor) {
  return tensor ? std::optional((*this)(*tensor)) : std::nullopt;
}

QuantizedTensor Placeholders::operator()(QuantizedTensor q) {
  q.data = (*this)(q.data);
  q.scale = (*this)(q.scale);
  q.global_scale = (*this)(q.global_scale);
  q.zero_point = (*this)(q.zero_point);
  return q;
}

PackedWeight Placeholders::operator()(PackedWeight w) {
  w.buffer = (*this)(w.buffer);
  w.global_scale = (*this)(w.global_scale);
  return w;
}

AnyOperand Placeholders::operator()(const Operand& operand) {
  return std::visit([this](const auto& held) { return AnyOperand((*this)(held)); }, operand);
}

Result Placeholders::operator()(const Result& result) {
  return std::visit([this](const auto& held) { return Result((*this)(held)); }, result);
}

RmsNormOptions Placeholders::operator()(RmsNormOptions options) {
  options.weight = (*this)(options.weight);
  return options;
}

LinearOptions Placeholders::operator()(LinearOptions options) {
  options.bias = (*this)(options.bias);
  options.workspace.reset();
  return options;
}

MoeOptions Placeholders::operator()(MoeOptions options) {
  options.gate_up_bias = (*this)(options.gate_up_bias);
  options.down_bias = (*this)(options.down_bias);
  options.workspace.reset();
  return options;
}

int64_t token_count(const Check& check, const AnyOperand& x) {
  const auto* const packed = std::get_if<PackedWeight>(&x);
  const Dims& shape = packed ? packed->shape : storage_of(x).shape;
  check.value(shape.size() == 2, "x must have shape (M, K), where M is the most tokens, but is of rank ", shape.size());
  return shape[0];
}

TensorSpan first_rows(TensorSpan tensor, int64_t rows) {
  tensor.shape[0] = rows;
  return tensor;
}

QuantizedTensor first_rows(QuantizedTensor q, int64_t rows) {
  q.data.shape[0] = rows;
  const Dims scales = quantized_shapes(q.shape(), q.format, q.swizzled).scale;
  if (q.swizzled) {
    q.scale = TensorSpan::contiguous(q.scale.data, q.scale.dtype, scales, q.scale.device);
  } else if (scales.size() > 0) {
    cut_unless_shared(q.scale, scales[0]);
  }
  if (q.global_scale) cut_unless_shared(*q.global_scale, rows);
  return q;
}

AnyOperand first_rows(const AnyOperand& operand, int64_t rows) {
  if (const auto* dense = std::get_if<TensorSpan>(&operand)) return first_rows(*dense, rows);
  if (const auto* q = std::get_if<QuantizedTensor>(&operand)) return first_rows(*q, rows);
  PackedWeight w = std::get<PackedWeight>(operand);
  w.shape[0] = rows;
  w.buffer.shape[0] = packed_bytes(w.shape, w.format);
  if (w.global_scale) cut_unless_shared(*w.global_scale, rows);
  return w;
}

}  // namespace falchion::detail
