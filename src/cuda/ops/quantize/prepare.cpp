// The passes that bring an operand into a form that the tuned GEMM can address.
#include <bit>
#include <cstdlib>

#include "common/gemm/config.hpp"
#include "common/params/copy.hpp"
#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/plain.hpp"
#include "cuda/ops/spread.hpp"

namespace falchion::detail::cuda {
namespace {

KernelSource copy_source(const int& bytes) {
  return {.name = concat("falchion_copy_", 8 * bytes, "bit"),
          .header = "copy.cuh",
          .function = concat("copy<", bytes, ">"),
          .params = "CopyPlan",
          .threads = kPlainThreads};
}

CopyPlan plan_copy(const CopyParams& rows) {
  const auto& [from, to] = rows;
  if (!has_aligned_rows(to, CopyPlan::kPieceBytes)) return {rows, CopyMethod::kElements, to.count, to.width};
  const int64_t pieces = ceil_div(to.width * bytes_of(to.dtype), CopyPlan::kPieceBytes);
  if (has_aligned_rows(from, CopyPlan::kPieceBytes)) return {rows, CopyMethod::kVectors, to.count, pieces};
  if (std::abs(from.column_stride) <= std::abs(from.level[0].stride)) {
    return {rows, CopyMethod::kGatherAlong, to.count, pieces};
  }
  return {rows, CopyMethod::kGatherDown, ceil_div(pieces, 2), 2 * to.count};
}

KernelSource scales_source(const DType& dtype) {
  return {.name = concat("falchion_copy_scales_", dtype),
          .header = "copy.cuh",
          .function = concat("copy_scales<", literal(dtype), ">"),
          .params = "CopyScalesParams",
          .threads = kPlainThreads};
}

struct AlignConfig {
  Format format;
  Walk walk;

  bool operator==(const AlignConfig&) const = default;
};

/// A strip is a warp's, unless a whole row needs fewer lanes.
AlignConfig align_config(const GemmOperand& from) {
  constexpr int kLength = 16;
  constexpr int kChunks = 4;
  const auto wanted = std::bit_ceil(uint64_t(ceil_div(from.columns, kLength * kChunks)));
  const int lanes = int(greater(lesser(wanted, 32), AlignParams::kColumns / kLength));
  return {from.format, {access_to(from.quantized_rows(), kLength), kLength, kChunks, lanes * kLength, lanes}};
}

KernelSource align_source(const AlignConfig& c) {
  return {.name = concat("falchion_align_", info_of(c.format).name, "_t", c.walk.lanes, label(c.walk.access)),
          .header = "quantize/align.cuh",
          .function = concat("quantize::align_blocks<", literal(c.format), ", Walk", literal(c.walk), ">"),
          .params = "AlignParams",
          .threads = kPlainThreads};
}

}  // namespace

KernelSource copy_kernel(const DType& dtype) { return copy_source(bytes_of(dtype)); }

void copy(const Queue& queue, const CopyParams& params) {
  const CopyPlan plan = plan_copy(params);
  launch_items(queue, copy_source, bytes_of(params.to.dtype), plan.lines * plan.line_items, plan);
}

KernelSource copy_scales_kernel(const GemmOperand& from) { return scales_source(from.scale.dtype); }

void copy_scales(const Queue& queue, const GemmOperand& from, float* to) {
  const CopyScalesParams params{from, to, ceil_div(from.rows, from.block.rows),
                                ceil_div(from.columns, from.block.columns)};
  launch_items(queue, scales_source, from.scale.dtype, from.matrices * params.rows * params.columns, params);
}

KernelSource align_kernel(const GemmOperand& from) { return align_source(align_config(from)); }

void align_blocks(const Queue& queue, const GemmOperand& from, const Rows& codes, float* scales) {
  const AlignConfig config = align_config(from);
  const Grid grid{strip_ctas(config.walk, codes)};
  if (grid.ctas == 0) return;
  kernel_for(queue, config, align_source).launch(queue, grid, AlignParams{from.quantized_rows(), codes, scales});
}

std::vector<KernelSource> prepare_catalog(int sm) {
  using enum DType;
  std::vector<KernelSource> sources = {copy_kernel(kFloat8E4M3FN), copy_kernel(kBFloat16), copy_kernel(kFloat32)};
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat8E8M0FNU, kFloat8E4M3FN}) {
    sources.push_back(scales_source(dtype));
  }
  alignas(kVectorBytes) static uint8_t somewhere[2];  // no launch follows
  const Rows kinds[] = {{.width = 4096},
                        {.data = somewhere, .width = 1001, .column_stride = 1},
                        {.data = somewhere + 1, .width = 512, .column_stride = 1},
                        {.data = somewhere, .width = 64, .column_stride = 8}};
  for (const Rows& data : kinds) {
    GemmOperand from{.data = data, .columns = data.width};
    from.data.dtype = kFloat8E4M3FN;
    sources.push_back(widen_kernel(from, kBFloat16));
    from.data.dtype = kFloat8E5M2;
    sources.push_back(widen_kernel(from, kFloat16));
    for (const Format format : kFormatsWhere<decodes_to_fp8>) {
      from.format = format;
      if (sm >= 90) sources.push_back(align_kernel(from));
    }
  }
  for (const Format format : kFormatsWhere<has_float_decoder>) {
    const GemmOperand from{.data = kinds[0], .columns = kinds[0].width, .has_format = true, .format = format};
    sources.push_back(widen_kernel(from, kBFloat16));
  }
  return sources;
}

}  // namespace falchion::detail::cuda
