// The rules for quantized and packed tensors, shared by every operation that takes one.
#pragma once

#include "common/formats/rows.hpp"
#include "core/check.hpp"
#include "core/formats.hpp"
#include "falchion/quantized.hpp"

namespace falchion::detail {

Format parse_format(const Check& check, std::string_view name);
Rounding parse_rounding(const Check& check, std::string_view name);

QuantizedShapes quantized_shapes(const Check& check, const Dims& shape, Format format, bool swizzled);

/// The layout of each matrix of a packed tensor of this logical shape.
PackedLayout packed_layout(const Check& check, const Dims& shape, Format format);
PackedLayout packed_layout(const Check& check, const QuantizedTensor& q, bool has_column_order);
PackedLayout packed_layout(const Check& check, const PackedWeight& w);

/// Integer weights have a layout for each type of scale, with and without zero points and an order of columns.
inline constexpr int kFirstIntegerLayout = 16;
inline constexpr int kIntegerLayouts = 3 * 2 * 2;
/// As PackedWeight::layout_version.
int version_of(const PackedLayout& layout);

int64_t packed_bytes(const PackedLayout& layout, const Dims& shape);
/// For a format that is not an integer one.
int64_t packed_bytes(const Check& check, const Dims& shape, Format format);

/// The buffer of a checked weight whose format has no units: all its codes, with rows on a 16-byte pitch, then
/// all its scales in FP32.
QuantizedTensor stored_tensor(const PackedWeight& w);

/// How many matrices a tensor is a stack of, and how many rows each has.
int64_t matrices_in(const Dims& shape);
int64_t matrix_rows_in(const Dims& shape);

/// Checks `q`, which must be on the same device as `first`.
QuantizedRows checked_rows(const Check& check, const QuantizedTensor& q, Argument first);

/// Checks that `x` can be quantized into `out`.
QuantizedRows checked_result(const Check& check, const QuantizedTensor& out, Argument x, Rounding rounding);

/// Checks that q's codes and scales can be written while `source` is read.
void check_writable(const Check& check, const QuantizedTensor& q, Argument source);

/// Checks that `written` overlaps no part of the other tensor.
void check_disjoint(const Check& check, Argument written, const QuantizedTensor& q);
void check_disjoint(const Check& check, Argument written, const PackedWeight& w);

/// Checks `w`, which must be on the same device as `first`, and returns its global scale for each row.
Rows check_packed(const Check& check, const PackedWeight& w, Argument first);

}  // namespace falchion::detail
