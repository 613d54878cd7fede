#include "core/quantized.hpp"

#include "core/strides.hpp"

namespace falchion {
namespace detail {
namespace {

void check_storage_type(const Check& check, Argument argument, DType own, Format format) {
  const DType dtype = argument.tensor.dtype;
  if (own == DType::kFloat32) return check.floating(argument);
  check.type(own != DType::kUint8 || dtype == own, argument.name, " must be uint8 for ", info_of(format).name,
             ", whose codes are unsigned, but is ", dtype);
  check.type(dtype == own || dtype == DType::kUint8, argument.name, " must be ", own, " or uint8 for ",
             info_of(format).name, ", but is ", dtype);
}

/// A number for each row of a tensor of `shape`. The axes of `numbers` line up with the tensor's first ones, and it may
/// vary along all but the last `shared_axes`.
std::optional<Rows> broadcast_to_rows(const TensorSpan& numbers, const Dims& shape, int shared_axes) {
  TensorSpan per_row{numbers.data, numbers.dtype, with_width(shape, 1), shape, numbers.device};
  for (int axis = 0; axis < shape.size(); ++axis) per_row.strides[axis] = 0;
  for (int axis = 0; axis < numbers.shape.size(); ++axis) {
    if (numbers.shape[axis] == 1) continue;
    if (axis >= shape.size() - shared_axes || numbers.shape[axis] != shape[axis]) return std::nullopt;
    per_row.strides[axis] = numbers.strides[axis];
  }
  return rows_of(per_row);
}

Rows global_scale_rows(const Check& check, const std::optional<TensorSpan>& given, const Dims& shape, Format format,
                       Argument first) {
  if (!given) return {};
  check.value(info_of(format).has_global_scale, info_of(format).name, " has no global scale, but one was given");
  check.readable({"global_scale", *given}, first);
  check.type(given->dtype == DType::kFloat32, "global_scale must be float32, but is ", given->dtype);
  if (const auto rows = broadcast_to_rows(*given, shape, 1)) return *rows;
  check.fail(Error::Kind::kValue, "global_scale must be one number, or one for each row or group of a tensor of shape ",
             shape, ", but has shape ", given->shape);
}

/// Of q's scales, or of zero points that have their shape.
Rows scale_rows(const Check& check, const QuantizedTensor& q, const TensorSpan& scale, const Dims& shape) {
  const FormatInfo info = info_of(q.format);
  const Dims expected = quantized_shapes(check, shape, q.format, q.swizzled).scale;
  if (q.swizzled) {
    check.value(scale.shape.product() == expected.product(), "a swizzled ", info.name, " tensor of shape ", shape,
                " has ", expected.product(), " scales, but scale has ", scale.shape.product());
    check.contiguous({"a swizzled scale", scale});
    return rows_of(TensorSpan::contiguous(scale.data, scale.dtype, expected));
  }
  // Checkpoints differ in the axes of size 1 that they give these two, and stack those of several matrices.
  if (info.block == FormatInfo::kWhole) {
    const bool by_row = info.block_rows == 1;
    const auto rows = broadcast_to_rows(scale, shape, by_row ? 1 : 2);
    if (rows && (!by_row || scale.shape.product() == expected.product())) return *rows;
  }
  check.value(scale.shape == expected, "an ", info.name, " tensor of shape ", shape, " has scales of shape ", expected,
              ", but scale has shape ", scale.shape);
  return rows_of(scale);
}

Rows zero_point_rows(const Check& check, const QuantizedTensor& q, const Dims& shape, Argument first) {
  if (!q.zero_point) return {};
  const TensorSpan& given = *q.zero_point;
  check.value(is_integer_format(q.format), info_of(q.format).name, " has no zero points, but they were given");
  check.readable({"zero_point", given}, first);
  check.type(given.dtype == DType::kUint8, "zero_point must be uint8, but is ", given.dtype);
  check.value(given.shape == q.scale.shape, "zero_point must have the shape of scale, ", q.scale.shape, ", but has ",
              given.shape);
  return scale_rows(check, q, given, shape);
}

void check_shape(const Check& check, const Dims& shape, Format format) {
  const FormatInfo info = info_of(format);
  check.value(info.name != nullptr, "format number ", int(format), " does not exist");
  check.value(shape.size() >= 1, "a quantized tensor needs at least 1 dimension, but this one has 0");
  for (const int64_t size : shape) check.value(size >= 0, "shape ", shape, " has a negative size");
  check.value(shape.back() % info.elements_per_byte() == 0, info.name, " holds two codes in a byte, so it needs an ",
              "even last axis, but the shape is ", shape);
}

/// Of the rows of a stored_tensor(). TMA needs this.
int64_t pitch_of(const Dims& shape) { return round_up(shape.back(), alignof(Words4)); }

}  // namespace

Format parse_format(const Check& check, std::string_view name) {
  for (const Format format : kFormats) {
    if (name == info_of(format).name) return format;
  }
  std::string names;
  for (const Format format : kFormats) names += concat(names.empty() ? "" : ", ", info_of(format).name);
  check.fail(Error::Kind::kValue, "format must be one of ", names, ", but is '", name, "'");
}

Rounding parse_rounding(const Check& check, std::string_view name) {
  if (name == "up") return Rounding::kUp;
  if (name == "floor") return Rounding::kFloor;
  if (name == "even") return Rounding::kEven;
  check.fail(Error::Kind::kValue, "rounding must be one of up, floor, even, but is '", name, "'");
}

int64_t matrix_rows_in(const Dims& shape) { return shape.size() >= 2 ? shape[shape.size() - 2] : 1; }

int64_t matrices_in(const Dims& shape) {
  return Dims(std::span(shape.begin(), greater(shape.size() - 2, 0))).product();
}

QuantizedShapes quantized_shapes(const Check& check, const Dims& shape, Format format, bool swizzled) {
  check_shape(check, shape, format);
  const FormatInfo info = info_of(format);
  check.value(!swizzled || info.block_rows == 1, info.name,
              " shares a scale between rows, so it has no swizzled layout");
  check.value(!swizzled || !info.is_integer(), info.name, " is an integer format, which has no swizzled layout");
  const int64_t blocks = blocks_along(shape.back(), info.block);
  QuantizedShapes shapes{with_width(shape, shape.back() / info.elements_per_byte()), with_width(shape, blocks)};
  if (info.one_scale_per_tensor()) {
    shapes.scale = {};
  } else if (shape.size() >= 2) {
    shapes.scale[shape.size() - 2] = blocks_along(matrix_rows_in(shape), info.block_rows);
  }
  if (swizzled) {  // torchao's shape, in which a tile is 32 by 16
    if (shape.size() == 1) shapes.scale = {1, blocks};
    const int last = shapes.scale.size() - 1;
    shapes.scale[last - 1] = 32 * ceil_div(matrix_rows_in(shape), layout::ScaleSwizzle::kTileRows);
    shapes.scale[last] = 16 * ceil_div(blocks, layout::ScaleSwizzle::kTileColumns);
  }
  return shapes;
}

PackedLayout packed_layout(const Check& check, const Dims& shape, Format format) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  check.value(shape.size() >= 2, "a packed weight needs at least 2 dimensions, but the shape is ", shape);
  check_shape(check, shape, format);
  check.value(matrix_rows_in(shape) <= kLimit && shape.back() <= kLimit,
              "N and K may be at most 2^30, but the shape is ", shape);
  return {format, matrix_rows_in(shape), shape.back()};
}

int version_of(const PackedLayout& layout) {
  if (!is_integer_format(layout.format)) return kPackedLayoutVersion;
  return kFirstIntegerLayout + 4 * int(layout.scale) + 2 * int{layout.has_zero_points} + int{layout.has_column_order};
}

PackedLayout packed_layout(const Check& check, const QuantizedTensor& q, bool has_column_order) {
  PackedLayout layout = packed_layout(check, q.shape(), q.format);
  check.value(is_integer_format(q.format) || !has_column_order,
              "columns can be given only for integer formats, but q is ", info_of(q.format).name);
  if (!is_integer_format(q.format)) return layout;
  check.floating({"scale", q.scale});
  return {q.format, layout.rows, layout.columns, q.scale.dtype, q.zero_point.has_value(), has_column_order};
}

PackedLayout packed_layout(const Check& check, const PackedWeight& w) {
  const bool integers = is_integer_format(w.format);
  const int first = integers ? kFirstIntegerLayout : kPackedLayoutVersion;
  const int last = integers ? kFirstIntegerLayout + kIntegerLayouts - 1 : first;
  if (w.layout_version < first || w.layout_version > last) {
    check.fail(Error::Kind::kValue, "w is in packed layout ", w.layout_version, " but this release reads layout ",
               first, integers ? concat(" to ", last) : "", "; pack the quantized tensor again");
  }
  const PackedLayout layout = packed_layout(check, w.shape, w.format);
  const int variant = w.layout_version - first;
  return {w.format, layout.rows, layout.columns, DType(variant / 4), (variant & 2) != 0, (variant & 1) != 0};
}

int64_t packed_bytes(const PackedLayout& layout, const Dims& shape) {
  const Format format = layout.format;
  if (has_units(format)) return Dims{layout.bytes(), matrices_in(shape)}.product();
  const FormatInfo info = info_of(format);
  const int64_t scales = blocks_along(layout.rows, info.block_rows) * blocks_along(layout.columns, info.block);
  return Dims{layout.rows * pitch_of(shape) + scales * int{sizeof(float)}, matrices_in(shape)}.product();
}

int64_t packed_bytes(const Check& check, const Dims& shape, Format format) {
  const PackedLayout layout = packed_layout(check, shape, format);
  check.value(!is_integer_format(format), "the size of a packed ", info_of(format).name,
              " weight depends on its scales and zero points, so give the QuantizedTensor and not its shape");
  return packed_bytes(layout, shape);
}

QuantizedTensor stored_tensor(const PackedWeight& w) {
  const FormatInfo info = info_of(w.format);
  const Dims padded = with_width(w.shape, pitch_of(w.shape));
  Dims grid = with_width(w.shape, blocks_along(w.shape.back(), info.block));
  grid[grid.size() - 2] = blocks_along(matrix_rows_in(w.shape), info.block_rows);
  const auto* const start = static_cast<const uint8_t*>(w.buffer.data);
  QuantizedTensor q{TensorSpan::contiguous(start, info.element, padded, w.buffer.device),
                    TensorSpan::contiguous(start + padded.product(), info.scale, grid, w.buffer.device), w.format};
  q.data.shape = w.shape;
  return q;
}

QuantizedRows checked_rows(const Check& check, const QuantizedTensor& q, Argument first) {
  const FormatInfo info = info_of(q.format);
  check.readable({"data", q.data}, first);
  check.readable({"scale", q.scale}, first);
  check_storage_type(check, {"data", q.data},
                     info.is_integer() && q.data.dtype != info.element ? DType::kUint8 : info.element, q.format);
  check_storage_type(check, {"scale", q.scale}, info.scale, q.format);

  const Dims shape = q.shape();
  check_shape(check, shape, q.format);
  return {.data = rows_of(q.data),
          .scale = scale_rows(check, q, q.scale, shape),
          .global_scale = global_scale_rows(check, q.global_scale, shape, q.format, first),
          .matrix_rows = matrix_rows_in(shape),
          .blocks = blocks_along(shape.back(), info.block),
          .format = q.format,
          .swizzled = q.swizzled,
          .zero_point = zero_point_rows(check, q, shape, first)};
}

QuantizedRows checked_result(const Check& check, const QuantizedTensor& out, Argument x, Rounding rounding) {
  const FormatInfo info = info_of(out.format);
  const QuantizedRows rows = checked_rows(check, out, x);
  check.value(out.shape() == x.tensor.shape, "out has logical shape ", out.shape(), " but x has shape ",
              x.tensor.shape);
  check.type(info.is_integer() || bytes_of(out.scale.dtype) == bytes_of(info.scale), "scale is written as ", info.scale,
             ", but is ", out.scale.dtype);
  check_writable(check, out, x);
  check.value(rounding == Rounding::kUp || info.is_mx(),
              "rounding can be chosen only for MX formats, but the format is ", info.name);
  return rows;
}

void check_writable(const Check& check, const QuantizedTensor& q, Argument source) {
  for (const Argument part : {Argument{"data", q.data}, Argument{"scale", q.scale}}) {
    check.writable(part, source);
    check.disjoint(part, source);
    if (q.global_scale) check.disjoint(part, {"global_scale", *q.global_scale});
  }
  check.disjoint({"data", q.data}, {"scale", q.scale});
  if (!q.zero_point) return;
  const Argument zero_point{"zero_point", *q.zero_point};
  check.writable(zero_point, source);
  for (const Argument other : {source, Argument{"data", q.data}, Argument{"scale", q.scale}})
    check.disjoint(zero_point, other);
}

void check_disjoint(const Check& check, Argument written, const QuantizedTensor& q) {
  check.disjoint(written, {"data", q.data});
  check.disjoint(written, {"scale", q.scale});
  if (q.global_scale) check.disjoint(written, {"global_scale", *q.global_scale});
  if (q.zero_point) check.disjoint(written, {"zero_point", *q.zero_point});
}

void check_disjoint(const Check& check, Argument written, const PackedWeight& w) {
  check.disjoint(written, {"w", w.buffer});
  if (w.global_scale) check.disjoint(written, {"global_scale", *w.global_scale});
}

Rows check_packed(const Check& check, const PackedWeight& w, Argument first) {
  const PackedLayout layout = packed_layout(check, w);
  check.readable({"w", w.buffer}, first);
  check.type(w.buffer.dtype == DType::kUint8, "a packed buffer must be uint8, but is ", w.buffer.dtype);
  const Dims expected{packed_bytes(layout, w.shape)};
  check.value(w.buffer.shape == expected, "the packed layout of an ", info_of(w.format).name, " weight of shape ",
              w.shape, " is a buffer of shape ", expected, ", but this one has shape ", w.buffer.shape);
  check.contiguous({"a packed buffer", w.buffer});
  check.value(expected[0] == 0 || is_aligned(w.buffer.data, alignof(Words4)),
              "a packed buffer must start on a multiple of ", alignof(Words4), " bytes, but is at ", w.buffer.data);
  return global_scale_rows(check, w.global_scale, w.shape, w.format, first);
}

}  // namespace detail

Format parse_format(std::string_view name) { return detail::parse_format(detail::Check("parse_format"), name); }

Dims QuantizedTensor::shape() const {
  if (data.shape.size() == 0) return {};
  return detail::with_width(data.shape, data.shape.back() * info_of(format).elements_per_byte());
}

QuantizedShapes quantized_shapes(const Dims& shape, Format format, bool swizzled) {
  return detail::quantized_shapes(detail::Check("quantized_shapes"), shape, format, swizzled);
}

int64_t packed_bytes(const Dims& shape, Format format) {
  return detail::packed_bytes(detail::Check("packed_bytes"), shape, format);
}

PackedWeight packed_weight(void* buffer, const Dims& shape, Format format, Device device,
                           const std::optional<TensorSpan>& global_scale) {
  const int64_t bytes = detail::packed_bytes(detail::Check("packed_weight"), shape, format);
  return {.buffer = TensorSpan::contiguous(buffer, DType::kUint8, {bytes}, device),
          .shape = shape,
          .format = format,
          .global_scale = global_scale,
          .layout_version = detail::kPackedLayoutVersion};
}

int64_t packed_bytes(const QuantizedTensor& q, const PackOptions& options) {
  return detail::packed_bytes(detail::packed_layout(detail::Check("packed_bytes"), q, options.columns.has_value()),
                              q.shape());
}

PackedWeight packed_weight(void* buffer, const QuantizedTensor& q, const PackOptions& options) {
  const detail::PackedLayout layout =
      detail::packed_layout(detail::Check("packed_weight"), q, options.columns.has_value());
  return {
      .buffer = TensorSpan::contiguous(buffer, DType::kUint8, {detail::packed_bytes(layout, q.shape())}, q.data.device),
      .shape = q.shape(),
      .format = q.format,
      .global_scale = q.global_scale,
      .layout_version = detail::version_of(layout)};
}

std::optional<TensorSpan> column_order(const PackedWeight& w) {
  const detail::Check check("column_order");
  detail::check_packed(check, w, {"w", w.buffer});
  const detail::PackedLayout layout = detail::packed_layout(check, w);
  if (!layout.has_column_order) return std::nullopt;
  const Dims stack(std::span(w.shape.begin(), w.shape.end() - 1));
  TensorSpan order =
      TensorSpan::contiguous(static_cast<uint8_t*>(w.buffer.data) + layout.column_order_offset(), DType::kInt32,
                             detail::with_width(stack, layout.bytes() / 4), w.buffer.device);
  order.shape = detail::with_width(stack, layout.columns);
  return order;
}

}  // namespace falchion
