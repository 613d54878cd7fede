#include "core/problems.hpp"

#include <vector>

#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

PackParams both_layouts(const Check& check, const QuantizedRows& plain, const PackedWeight& w) {
  return {plain, static_cast<uint8_t*>(w.buffer.data), packed_layout(check, w), matrices_in(w.shape)};
}

std::string parts_of(const PackedLayout& layout) {
  return concat(layout.scale, " scales, ", layout.has_zero_points ? "" : "no ", "zero points and ",
                layout.has_column_order ? "an" : "no", " order of columns");
}

/// Checks that a packed integer weight has room for just what `q` and its columns are made of.
void check_same_parts(const Check& check, std::string_view q_name, const PackedLayout& q, std::string_view w_name,
                      const PackedLayout& w) {
  if (version_of(q) == version_of(w)) return;
  check.fail(Error::Kind::kValue, w_name, " has ", parts_of(w), ", but ", q_name, " has ", parts_of(q));
}

/// A row of int32 for each matrix of `q`. Of int64 those are the low halves.
Rows column_order_rows(const Check& check, const QuantizedTensor& q, const PackedWeight& out,
                       const PackOptions& options) {
  check_same_parts(check, "q", packed_layout(check, q, options.columns.has_value()), "out", packed_layout(check, out));
  if (!options.columns) return {};
  const Argument columns{"columns", *options.columns};
  check.readable(columns, {"data", q.data});
  check_columns(check, q.shape(), q.format, columns.tensor);
  check.disjoint({"the buffer", out.buffer}, columns);
  Rows rows = rows_of(columns.tensor);
  if (rows.count == 1) rows.level[0].stride = 0;
  rows.dtype = DType::kInt32;
  return rows;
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

void check_columns(const Check& check, const Dims& shape, Format format, const TensorSpan& columns) {
  check.value(is_integer_format(format), "columns can be given only for integer formats, but the format is ",
              info_of(format).name);
  check.value(shape.size() >= 2, "columns need a tensor of at least 2 dimensions, but the shape is ", shape);
  check.value(matrix_rows_in(shape) > 0, "columns need matrices of at least one row, but the shape is ", shape);
  check.type(columns.dtype == DType::kInt32 || columns.dtype == DType::kInt64,
             "columns must be int32 or int64, but is ", columns.dtype);
  const Dims each = with_width(Dims(std::span(shape.begin(), shape.end() - 1)), shape.back());
  check.shape({"columns", columns}, columns.shape.size() == 1 ? Dims{shape.back()} : each);
}

void check_permutations(const Check& check, const TensorSpan& columns) {
  const Rows rows = rows_of(columns);
  for (int64_t row = 0; row < rows.count; ++row) {
    std::vector<bool> seen(rows.width);
    for (int64_t i = 0; i < rows.width; ++i) {
      const uint8_t* const address = rows.row(row) + i * rows.column_stride;
      const int64_t column = rows.dtype == DType::kInt64 ? read_at<int64_t>(address) : read_at<int32_t>(address);
      const bool inside = column >= 0 && column < rows.width;
      check.value(inside && !seen[column], "columns must name each of 0 to ", rows.width - 1, " once, but has ", column,
                  inside ? " again" : "", " at index ", i);
      seen[column] = true;
    }
  }
}

PackProblem pack_problem(const QuantizedTensor& q, const PackedWeight& out, const PackOptions& options) {
  const Check check("pack");
  const QuantizedRows plain = checked_rows(check, q, {"data", q.data});
  check_packed(check, out, {"data", q.data});
  check_disjoint(check, {"the buffer", out.buffer}, q);
  PackParams params = both_layouts(check, plain, out);
  params.column_order = column_order_rows(check, q, out, options);
  if (has_units(out.format)) return params;
  // Copying leaves out the ends of ragged rows.
  const bool has_gaps = plain.data.width % alignof(Words4) != 0;
  return QuantizedCopy{rows_to_copy(check, q), rows_to_copy(check, stored_tensor(out)),
                       has_gaps ? out.buffer.shape[0] : 0};
}

PackExpertProblem pack_expert_problem(const QuantizedTensor& q, const PackedWeight& out, int64_t expert,
                                      const PackOptions& options) {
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

  PackParams params = both_layouts(check, plain, out);
  params.column_order = column_order_rows(check, q, out, options);
  if (has_units(out.format)) {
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
  const PackedLayout layout = packed_layout(check, w);
  check_same_parts(check, "out", packed_layout(check, out, layout.has_column_order), "w", layout);
  if (has_units(w.format)) return both_layouts(check, plain, w);
  check.type(out.scale.dtype == DType::kFloat32, "scale is written as float32, but is ", out.scale.dtype);
  return QuantizedCopy{rows_to_copy(check, stored_tensor(w)), rows_to_copy(check, out), 0};
}

}  // namespace falchion::detail
