#include "core/problems.hpp"

#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

PackParams both_layouts(const Check& check, const QuantizedRows& plain, const PackedWeight& w) {
  return {plain, static_cast<uint8_t*>(w.buffer.data), packed_layout(check, w.shape, w.format), matrices_in(w.shape)};
}

/// For a QuantizedCopy. A matrix with no rows may still have its one scale, which goes as that of an empty row.
QuantizedRows rows_to_copy(const Check& check, QuantizedTensor q) {
  if (Dims& shape = q.data.shape; info_of(q.format).one_scale_per_tensor() && matrix_rows_in(shape) == 0) {
    shape[shape.size() - 2] = 1;
    shape[shape.size() - 1] = 0;
  }
  return checked_rows(check, q, {"data", q.data});
}

/// tensor[index], for a tensor whose first axis has that index.
TensorSpan selected(const TensorSpan& tensor, int64_t index) {
  const auto rest = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
  return {static_cast<uint8_t*>(tensor.data) + index * tensor.strides[0] * bytes_of(tensor.dtype), tensor.dtype,
          rest(tensor.shape), rest(tensor.strides), tensor.device};
}

/// A matrix's global scale, which is one number or one for each row, as a column of so many.
TensorSpan as_column(const TensorSpan& scale, int64_t rows) {
  return {scale.data, scale.dtype, {rows, 1}, {scale.shape.product() == 1 ? 0 : scale.strides[0], 1}, scale.device};
}

std::optional<CopyParams> global_scale_copy(const Check& check, const QuantizedTensor& q, const PackedWeight& out,
                                            int64_t expert) {
  if (!q.global_scale) return std::nullopt;
  const int64_t given = q.global_scale->shape.product();
  const Dims wanted = given == 1 ? Dims{out.shape[0]} : Dims{out.shape[0], out.shape[1]};
  if (!out.global_scale) {
    check.fail(Error::Kind::kValue, "q has a global scale, so out needs one of shape ", wanted, ", but has none");
  }
  const TensorSpan& all = *out.global_scale;
  check.value(all.shape.size() > 0 && all.shape[0] == out.shape[0] && all.shape.product() >= wanted.product(),
              "out needs a global scale of shape ", wanted, " to hold q's, but has one of shape ", all.shape);
  const Argument written{"out's global scale", all};
  check.writable(written, {"data", q.data});
  check.disjoint(written, {"the buffer", out.buffer});
  const int64_t rows = all.shape.product() / out.shape[0];
  const TensorSpan from = as_column(*q.global_scale, rows);
  const TensorSpan to = as_column(selected(all, expert), rows);
  if (rows == 0 || is_same_view(from, to)) return std::nullopt;
  check_disjoint(check, {written.name, to}, q);
  return CopyParams{rows_of(from), rows_of(to)};
}

}  // namespace

void check_dense_input(const Check& check, Argument x) {
  check.readable(x, x);
  check.floating(x);
  check.value(x.tensor.shape.size() >= 1, x.name, " needs at least 1 dimension, but has 0");
}

void check_dense_output(const Check& check, Argument out, const Dims& shape, Argument first) {
  check.writable(out, first);
  check.floating(out);
  check.shape(out, shape);
}

Rows per_column(const Check& check, std::string_view name, const std::optional<TensorSpan>& vector, Argument matrix,
                Argument first) {
  if (!vector) return {};
  const Argument argument{name, *vector};
  check.readable(argument, first);
  check.floating(argument);
  check.shape(argument, {matrix.tensor.shape.back()});
  return rows_of(*vector);
}

QuantizeProblem quantize_problem(const TensorSpan& x, const QuantizedTensor& out, const QuantizeOptions& options) {
  const Check check("quantize");
  const Argument input{"x", x};
  check_dense_input(check, input);
  const QuantizedRows quantized = checked_result(check, out, input, options.rounding);

  const bool find_global_scale = out.global_scale.has_value() && !options.global_scale_given;
  if (find_global_scale) {
    check.value(out.global_scale->shape.product() == 1, "a global scale that quantize finds is one number, but ",
                "global_scale has shape ", out.global_scale->shape);
    check.disjoint({"global_scale", *out.global_scale}, input);
  }
  const bool one_scale = info_of(out.format).one_scale_per_tensor();
  check.value(!one_scale || out.scale.shape.product() == 1, "the scale that quantize finds for ",
              info_of(out.format).name, " is one number, but scale has shape ", out.scale.shape);
  return {{rows_of(x), quantized, options.rounding}, find_global_scale || one_scale};
}

QuantizeParams dequantize_problem(const QuantizedTensor& q, const TensorSpan& out) {
  const Check check("dequantize");
  const QuantizedRows quantized = checked_rows(check, q, {"data", q.data});
  check_dense_output(check, {"the result", out}, q.shape(), {"data", q.data});
  check_disjoint(check, {"out", out}, q);
  return {rows_of(out), quantized, Rounding::kUp};
}

PackProblem pack_problem(const QuantizedTensor& q, const PackedWeight& out) {
  const Check check("pack");
  const QuantizedRows plain = checked_rows(check, q, {"data", q.data});
  check_packed(check, out, {"data", q.data});
  check_disjoint(check, {"the buffer", out.buffer}, q);
  if (has_packed_layout(out.format)) return both_layouts(check, plain, out);
  // Copying leaves out the ends of ragged rows.
  const bool has_gaps = plain.data.width % alignof(Words4) != 0;
  return QuantizedCopy{rows_to_copy(check, q), rows_to_copy(check, stored_tensor(out)),
                       has_gaps ? out.buffer.shape[0] : 0};
}

PackExpertProblem pack_expert_problem(const QuantizedTensor& q, const PackedWeight& out, int64_t expert) {
  const Check check("pack");
  const QuantizedRows plain = checked_rows(check, q, {"data", q.data});
  check_packed(check, out, {"data", q.data});
  check.value(out.shape.size() == 3, "out must have shape (G, N, K) to take an expert, but has ", out.shape);
  check.value(expert >= 0 && expert < out.shape[0], "out has ", out.shape[0], " experts, so there is no expert ",
              expert);
  check.value(q.format == out.format, "q is ", info_of(q.format).name, " but out is ", info_of(out.format).name);
  const Dims shape{out.shape[1], out.shape[2]};
  check.value(q.shape() == shape, "q must have an expert's logical shape, ", shape, ", but has ", q.shape());
  check_disjoint(check, {"the buffer", out.buffer}, q);
  const std::optional<CopyParams> global_scale = global_scale_copy(check, q, out, expert);

  if (has_packed_layout(out.format)) {
    PackParams params = both_layouts(check, plain, out);
    params.packed += expert * params.layout.bytes();
    params.matrices = 1;
    return {params, global_scale};
  }
  QuantizedTensor place = stored_tensor(out);
  const int64_t code_bytes = place.data.strides[0];
  place.data = selected(place.data, expert);
  place.scale = selected(place.scale, expert);
  const bool has_gaps = plain.data.width % alignof(Words4) != 0;
  return {QuantizedCopy{rows_to_copy(check, q), rows_to_copy(check, place), has_gaps ? code_bytes : 0}, global_scale};
}

PackProblem unpack_problem(const PackedWeight& w, const QuantizedTensor& out) {
  const Check check("unpack");
  const Argument input{"w", w.buffer};
  check_packed(check, w, input);
  const QuantizedRows plain = checked_rows(check, out, input);
  check.value(out.format == w.format, "out is ", info_of(out.format).name, " but w is ", info_of(w.format).name);
  check.value(out.shape() == w.shape, "out has logical shape ", out.shape(), " but w has ", w.shape);
  check_writable(check, out, input);
  if (has_packed_layout(w.format)) return both_layouts(check, plain, w);
  check.type(out.scale.dtype == DType::kFloat32, "scale is written as float32, but is ", out.scale.dtype);
  return QuantizedCopy{rows_to_copy(check, stored_tensor(w)), rows_to_copy(check, out), 0};
}

}  // namespace falchion::detail
