// The library's tables, which Python reads once so that no rule is written twice.
#include "common/formats/packed_layout.hpp"
#include "core/quantized.hpp"
#include "ffi/call.hpp"

namespace falchion::detail::ffi {

// Each format's name, and then the fields of Python's Format.
FALCHION_FFI(format_table, "formats") {
  Array<Any> rows;
  for (const Format format : kFormats) {
    const FormatInfo info = info_of(format);
    // Frameworks can do little with a 4-bit type, and checkpoints store bytes.
    const DType data = info.elements_per_byte() > 1 ? DType::kUint8 : info.element;
    rows.push_back(Array<Any>{std::string(info.name), std::string(name_of(data)), std::string(name_of(info.scale)),
                              info.elements_per_byte(), info.block_rows, info.block, info.has_global_scale,
                              info.is_integer(), std::string(name_of(info.element))});
  }
  return rows;
}

// The rows and blocks whose scales are swizzled together, and the shape in which those are stored.
FALCHION_FFI(scale_tile, "formats") {
  const Dims stored = quantized_shapes({1, 1}, Format::kMxfp8, true).scale;
  return Shape{layout::ScaleSwizzle::kTileRows, layout::ScaleSwizzle::kTileColumns, stored[0], stored[1]};
}

FALCHION_FFI(packed_layout_version, "pack") { return kPackedLayoutVersion; }

// The version of each layout of integer weights, its type of scale, and whether it has zero points and an order.
FALCHION_FFI(integer_layouts, "pack") {
  Array<Any> rows;
  for (int version = kFirstIntegerLayout; version < kFirstIntegerLayout + kIntegerLayouts; ++version) {
    const PackedLayout layout = packed_layout(call.check(), PackedWeight{{}, {0, 0}, kIntegerFormats[0], {}, version});
    rows.push_back(
        Array<Any>{version, std::string(name_of(layout.scale)), layout.has_zero_points, layout.has_column_order});
  }
  return rows;
}

FALCHION_FFI(gated_activations, "linear") {
  Array<String> names;
  for (int i = 0; const char* name : kActivationNames) {
    if (is_gated(Activation(i++))) names.push_back(name);
  }
  return names;
}

FALCHION_FFI(gpt_oss_constants, "linear") { return Array<double>{kGptOssLimit, kGptOssSlope}; }

}  // namespace falchion::detail::ffi
