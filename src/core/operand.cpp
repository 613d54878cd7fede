#include "core/operand.hpp"

#include <algorithm>

#include "core/quantized.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

using enum DType;

/// Larger blocks are cut down to this, which covers any operand and fits 32 bits.
constexpr int64_t kLargestBlock = int64_t{1} << 30;

TensorSpan transposed(TensorSpan tensor) {
  const int last = tensor.shape.size() - 1;
  std::swap(tensor.shape[last - 1], tensor.shape[last]);
  std::swap(tensor.strides[last - 1], tensor.strides[last]);
  return tensor;
}

/// The axis along which a byte's two codes are neighbours: that of stride 1. An axis of size 1 may have any stride,
/// so it counts only where no longer one does, or where it is the last.
int paired_axis(const Check& check, Argument argument) {
  const auto& [name, tensor] = argument;
  const int last = tensor.shape.size() - 1;
  for (const int64_t shortest : {2, 0}) {
    for (int axis = last; axis >= 0; --axis) {
      if (tensor.strides[axis] == 1 && (tensor.shape[axis] >= shortest || axis == last)) return axis;
    }
  }
  check.fail(Error::Kind::kValue, name, " holds two 4-bit codes in a byte, so one of its strides must be 1, but they ",
             "are ", tensor.strides);
}

GemmOperand::Block block_of(const Check& check, const Dims& block) {
  check.value(block.size() >= 1 && block.size() <= 3 && std::ranges::min(block) >= 1,
              "a scale mode is one to three positive sizes, but this one is ", block);
  const auto from_last = [&](int i) {
    return i < block.size() ? lesser(block[block.size() - 1 - i], kLargestBlock) : 1;
  };
  return {from_last(2), from_last(1), from_last(0)};
}

/// One entry for each block, with no padding.
Dims scale_grid(Dims shape, const GemmOperand::Block& block) {
  const int64_t sizes[] = {block.columns, block.rows, block.matrices};
  for (int i = 0; i < shape.size(); ++i) shape[shape.size() - 1 - i] = ceil_div(shape[shape.size() - 1 - i], sizes[i]);
  return shape;
}

void set_shape(CheckedOperand& checked, const Dims& shape) {
  checked.shape = shape;
  checked.operand.matrices = matrices_in(shape);
  checked.operand.rows = matrix_rows_in(shape);
  checked.operand.columns = shape.back();
}

void set_format(GemmOperand& operand, Format format) {
  const FormatInfo info = info_of(format);
  operand.data.dtype = info.element;
  if (!is_floating(info.scale)) operand.scale.dtype = info.scale;
  // A scale for a whole matrix is there for each of its rows.
  operand.block = {.rows = greater(info.block_rows, 1),
                   .columns = info.block == FormatInfo::kWhole ? kLargestBlock : info.block};
  operand.scaled = operand.has_format = true;
  operand.format = format;
}

bool is_of_format(const GemmOperand& operand, Format format) {
  const FormatInfo info = info_of(format);
  const bool same_columns =
      info.block == FormatInfo::kWhole ? operand.block.columns >= operand.columns : info.block == operand.block.columns;
  return info.element == operand.data.dtype && info.scale == operand.scale.dtype && same_columns &&
         info.block_rows == operand.block.rows && operand.block.matrices == 1 && !operand.pairs_down;
}

class OperandChecker {
 public:
  OperandChecker(const Check& check, std::string_view name, KAxis k_axis, Argument first)
      : check_(check), name_(name), k_last_(k_axis == KAxis::kLast), first_(first) {}

  CheckedOperand operator()(const TensorSpan& given) const {
    const int rank = given.shape.size();
    const int fewest = k_last_ ? 1 : 2;
    check_.readable({name_, given}, first_);
    check_.value(rank >= fewest, name_, " needs at least ", fewest, " dimension", k_last_ ? "" : "s", ", but has ",
                 rank);
    check_.type(given.dtype != kInt32 && given.dtype != kUint4x2 && given.dtype != kFloat8E8M0FNU, "the elements of ",
                name_, " cannot be ", given.dtype);
    const TensorSpan tensor = k_last_ ? given : transposed(given);

    CheckedOperand checked{{.data = rows_of(tensor)}, tensor.shape};
    if (tensor.dtype == kFloat4E2M1FNx2) {
      const int axis = paired_axis(check_, {name_, tensor});
      check_.type(axis >= rank - 2, name_, " pairs its 4-bit codes across batches, but they must pair within a matrix");
      checked.shape[axis] *= 2;
      checked.operand.pairs_down = axis == rank - 2;
    }
    set_shape(checked, checked.shape);
    return checked;
  }

  CheckedOperand operator()(const ScaledSpan& given) const {
    CheckedOperand checked = (*this)(given.data);
    GemmOperand& operand = checked.operand;
    const std::string scale_name = concat("the scale of ", name_);
    const Argument scale{scale_name, given.scale};
    check_.readable(scale, first_);
    const DType type = given.scale.dtype;
    check_.type(is_floating(type) || type == kFloat8E8M0FNU || type == kFloat8E4M3FN, scale_name,
                " must be float8_e8m0fnu, float8_e4m3fn, float32, float16 or bfloat16, but is ", type);
    const int64_t count = scale_count(check_, checked.shape, given.block, given.swizzled);
    check_.value(given.scale.shape.product() == count, name_, " has ", operand.rows, " rows of K = ", operand.columns,
                 ", which in blocks of ", given.block, given.swizzled ? ", swizzled," : "", " take ", count,
                 " scales, but its scale has ", given.scale.shape.product());

    operand.block = block_of(check_, given.block);
    operand.scaled = true;
    operand.swizzled = given.swizzled;
    operand.scale = rows_of(given.swizzled ? as_contiguous(scale, {count})
                                           : as_grid(scale, scale_grid(checked.shape, operand.block)));
    const auto* const format =
        std::ranges::find_if(kFloatFormats, [&](Format each) { return is_of_format(operand, each); });
    if (format != std::end(kFloatFormats)) set_format(operand, *format);
    return checked;
  }

  CheckedOperand operator()(const QuantizedTensor& q) const {
    check_.readable({name_, q.data}, first_);
    const QuantizedRows rows = checked_rows(check_, q, first_);
    CheckedOperand checked{{.data = rows.data, .scale = rows.scale, .global_scale = rows.global_scale}, {}};
    checked.operand.swizzled = q.swizzled;
    checked.operand.integers = {.has_zero_points = q.zero_point.has_value(), .zero_point = rows.zero_point};
    set_shape(checked, q.shape());
    set_format(checked.operand, q.format);
    return checked;
  }

  CheckedOperand operator()(const PackedWeight& w) const {
    CheckedOperand checked{{.global_scale = check_packed(check_, w, first_)}, {}};
    if (!has_units(w.format)) return (*this)(stored_tensor(w));
    const PackedLayout layout = packed_layout(check_, w);
    checked.operand.scale.dtype = layout.scale;
    checked.operand.integers = {.has_zero_points = layout.has_zero_points, .has_column_order = layout.has_column_order};
    checked.operand.data.data = static_cast<uint8_t*>(w.buffer.data);
    checked.operand.is_packed = true;
    set_shape(checked, w.shape);
    set_format(checked.operand, w.format);
    return checked;
  }

 private:
  [[nodiscard]] TensorSpan as_contiguous(Argument scale, const Dims& shape) const {
    check_.contiguous(scale);
    return TensorSpan::contiguous(scale.tensor.data, scale.tensor.dtype, shape, scale.tensor.device);
  }

  /// Contiguous scales of any shape are a list in the grid's order, which has K last. B's may also be transposed
  /// along with its elements. Where those two readings disagree, neither is guessed.
  [[nodiscard]] TensorSpan as_grid(Argument scale, const Dims& grid) const {
    const TensorSpan& given = scale.tensor;
    if (!k_last_ && given.shape.size() == grid.size() && transposed(given).shape == grid) {
      if (is_contiguous(transposed(given))) return transposed(given);
      check_.value(given.shape == grid && is_contiguous(given), scale.name, " has shape ", given.shape, " and strides ",
                   given.strides, ", which can be read in two ways: make it contiguous with shape ", grid,
                   ", K last, or the transpose of that");
    }
    return given.shape == grid ? given : as_contiguous(scale, grid);
  }

  const Check& check_;
  std::string_view name_;
  bool k_last_;
  Argument first_;
};

}  // namespace

const TensorSpan& storage_of(const AnyOperand& given) {
  if (const auto* dense = std::get_if<TensorSpan>(&given)) return *dense;
  if (const auto* packed = std::get_if<PackedWeight>(&given)) return packed->buffer;
  if (const auto* q = std::get_if<QuantizedTensor>(&given)) return q->data;
  return std::get<ScaledSpan>(given).data;
}

CheckedOperand checked_operand(const Check& check, std::string_view name, const AnyOperand& given, KAxis k_axis,
                               Argument first) {
  return std::visit(OperandChecker(check, name, k_axis, first), given);
}

void check_disjoint(const Check& check, Argument written, std::string_view name, const AnyOperand& given) {
  if (const auto* packed = std::get_if<PackedWeight>(&given)) return check_disjoint(check, written, *packed);
  if (const auto* q = std::get_if<QuantizedTensor>(&given)) return check_disjoint(check, written, *q);
  check.disjoint(written, {name, storage_of(given)});
  if (const auto* scaled = std::get_if<ScaledSpan>(&given)) check.disjoint(written, {"a scale", scaled->scale});
}

QuantizedTensor as_quantized(const Check& check, std::string_view name, const AnyOperand& given) {
  if (const auto* q = std::get_if<QuantizedTensor>(&given)) return *q;
  const auto* scaled = std::get_if<ScaledSpan>(&given);
  check.type(scaled != nullptr, name, " must be a QuantizedTensor or a ScaledOperand");
  const auto [operand, shape] = checked_operand(check, name, given, KAxis::kLast, {name, scaled->data});
  if (!operand.has_format && operand.data.dtype == kFloat8E4M3FN && scaled->scale.shape.product() == 1 &&
      !operand.swizzled) {
    return {scaled->data, scaled->scale, Format::kFp8Tensor};
  }
  check.type(operand.has_format, "no format has ", operand.data.dtype, " elements along rows of ", operand.columns,
             " with a ", operand.scale.dtype, " scale for each block of ", scaled->block, ", as ", name, " does");
  const Dims grid = scale_grid(shape, operand.block);
  const TensorSpan& scale = scaled->scale;
  const bool as_given = operand.swizzled || scale.shape == grid;
  return {.data = scaled->data,
          .scale = as_given ? scale : TensorSpan::contiguous(scale.data, scale.dtype, grid, scale.device),
          .format = operand.format,
          .swizzled = operand.swizzled};
}

int64_t scale_count(const Check& check, const Dims& shape, const Dims& block, bool swizzled) {
  check.value(shape.size() == 2 || shape.size() == 3, "a scaled operand must be of rank 2 or 3, but has shape ", shape);
  check.value(std::ranges::min(shape) >= 0 && std::ranges::max(shape) <= kLargestBlock,
              "sizes must be from 0 to 2^30, but the shape is ", shape);
  const Dims grid = scale_grid(shape, block_of(check, block));
  const MatrixCoord extent(matrix_rows_in(grid), grid.back());
  return Dims{matrices_in(grid), swizzled ? layout::ScaleSwizzle::packed(extent).capacity(extent) : extent.product()}
      .product();
}

TensorSpan in_elements(const Check& check, Argument argument) {
  TensorSpan tensor = argument.tensor;
  if (tensor.dtype != kFloat4E2M1FNx2) return tensor;
  const int paired = paired_axis(check, argument);
  for (int axis = 0; axis < tensor.shape.size(); ++axis) (axis == paired ? tensor.shape : tensor.strides)[axis] *= 2;
  return tensor;
}

}  // namespace falchion::detail
