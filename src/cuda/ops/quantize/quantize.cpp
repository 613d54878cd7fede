// The operators between dense and quantized tensors.
#include <algorithm>
#include <bit>

#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/plain.hpp"
#include "cuda/ops/spread.hpp"

namespace falchion::detail::cuda {
namespace {

/// A device function of quantize.cuh that takes rows in strips, with what it is compiled for.
struct StripKernel {
  std::string_view function;
  QuantizeConfig config;
  int threads = kPlainThreads;
  int resident = 1;

  bool operator==(const StripKernel&) const = default;
};

struct RowKernel {
  Format format;
  DType dense;
  Spread spread;

  bool operator==(const RowKernel&) const = default;
};

/// A device function of integers.cuh.
struct IntegerKernel {
  std::string_view function;
  Format format;
  DType dense;
  bool aligned;

  bool operator==(const IntegerKernel&) const = default;
};

KernelSource source_of(const IntegerKernel& kernel) {
  return {.name = concat("falchion_", kernel.function, '_', info_of(kernel.format).name, '_', kernel.dense,
                         kernel.aligned ? "" : "_strided"),
          .header = "quantize/integers.cuh",
          .function = concat("quantize::", kernel.function, "_integers<", literal(kernel.format), ", ",
                             literal(kernel.dense), ", ", literal(kernel.aligned), ">"),
          .params = "QuantizeParams",
          .threads = kPlainThreads};
}

KernelSource source_of(const StripKernel& kernel) {
  const QuantizeConfig& c = kernel.config;
  return {.name = concat("falchion_", kernel.function, '_', info_of(c.format).name, '_', c.dense, "_t", c.walk.lanes,
                         label(c.walk.access)),
          .header = "quantize/quantize.cuh",
          .function = concat("quantize::", kernel.function, "<QuantizeConfig{.format = ", literal(c.format),
                             ", .dense = ", literal(c.dense), ", .walk = ", literal(c.walk), "}>"),
          .params = "QuantizeParams",
          .threads = kernel.threads,
          .resident = kernel.resident};
}

KernelSource source_of(const RowKernel& kernel) {
  return {.name = concat("falchion_quantize_", info_of(kernel.format).name, '_', kernel.dense, label(kernel.spread)),
          .header = "quantize/quantize.cuh",
          .function = concat("quantize::quantize_rows<", literal(kernel.format), ", ", literal(kernel.dense),
                             ", Spread", literal(kernel.spread), ">"),
          .params = "QuantizeParams",
          .threads = kernel.spread.threads * kernel.spread.rows};
}

QuantizeConfig config_of(const QuantizeParams& params, int length, int chunks, int lanes) {
  const RowAccess access = common_access(length, params.dense, params.quantized);
  return {params.quantized.format, params.dense.dtype, {access, length, chunks, lanes * length, lanes}};
}

/// A strip is a warp's, unless a whole row needs fewer lanes.
QuantizeConfig strips_of(const QuantizeParams& params, int length, int chunks) {
  const auto lanes = std::bit_ceil(uint64_t(ceil_div(params.dense.width, length * chunks)));
  return config_of(params, length, chunks, int(greater(lesser(lanes, 32), 4)));
}

/// A thread takes two vectors at a time, which halves the work of choosing scales and the number of stores.
StripKernel strip_kernel(std::string_view function, const QuantizeParams& params) {
  return {function, strips_of(params, 2 * chunk_length(params.dense.dtype), 2)};
}

StripKernel square_kernel(const QuantizeParams& params) {
  constexpr int kLanes = 4;
  const FormatInfo info = info_of(params.quantized.format);
  const int length = 2 * chunk_length(params.dense.dtype);
  // One CTA loads while another agrees on its scale, where the registers allow two.
  const int resident =
      length == 16 && common_access(length, params.dense, params.quantized) == RowAccess::kAligned ? 2 : 1;
  return {"quantize_squares", config_of(params, length, info.block / (kLanes * length), kLanes),
          kLanes * info.block_rows, resident};
}

RowKernel row_kernel(const QuantizeParams& params, const Machine& machine) {
  const Rows& dense = params.dense;
  const RowAccess access = common_access(chunk_length(dense.dtype), dense, params.quantized);
  return {params.quantized.format, dense.dtype, spread_of(dense.width, dense.dtype, access, machine)};
}

StripKernel dequantizing_kernel(const QuantizeParams& params) {
  return {"dequantize", strips_of(params, chunk_length(params.dense.dtype), 4)};
}

IntegerKernel integer_kernel(std::string_view function, const QuantizeParams& params) {
  const QuantizedRows& q = params.quantized;
  const bool aligned = params.dense.width % kIntegerRun == 0 && has_aligned_rows(params.dense, 16) &&
                       has_aligned_rows(q.data, kIntegerRun / info_of(q.format).elements_per_byte());
  return {function, q.format, params.dense.dtype, aligned};
}

bool has_byte_scales(const GemmOperand& operand) { return operand.has_format && has_packed_layout(operand.format); }

/// The rows of an operand as widen() reads them. Without byte scales the format names only the element.
QuantizedRows rows_to_widen(const GemmOperand& from) {
  QuantizedRows rows = from.quantized_rows();
  rows.global_scale = {};
  if (has_byte_scales(from)) return rows;
  const auto element_of = [](Format format) { return info_of(format).element; };
  return {.data = rows.data, .format = *std::ranges::find(kFormats, from.data.dtype, element_of)};
}

/// The result's rows are aligned, and ragged only where the operand's are, so they have no say.
StripKernel widening_kernel(const GemmOperand& from, DType to) {
  StripKernel kernel = dequantizing_kernel({{.width = from.columns, .dtype = to}, rows_to_widen(from)});
  kernel.function = has_byte_scales(from) ? "widen_scaled" : "widen";
  return kernel;
}

/// Calls visit(kernel, grid) for each launch, in order.
template <class Visit>
void for_each_launch(const QuantizeProblem& problem, const Machine& machine, const Visit& visit) {
  const QuantizeParams& params = problem.params;
  const QuantizedRows& q = params.quantized;
  if (is_integer_format(q.format)) {
    const int64_t threads = params.dense.count * q.blocks * integer_block_lanes(q.format);
    return visit(integer_kernel("quantize", params), Grid{ceil_div(threads, kPlainThreads)});
  }
  if (info_of(q.format).one_scale_per_row()) {
    const RowKernel kernel = row_kernel(params, machine);
    return visit(kernel, grid_of(kernel.spread, params.dense.count));
  }
  if (info_of(q.format).block_rows > 1) return visit(square_kernel(params), Grid{q.scale.count * q.blocks});

  const StripKernel kernel = strip_kernel("quantize", params);
  const int64_t ctas = strip_ctas(kernel.config.walk, params.dense);
  if (problem.find_tensor_scale) {
    const int few_ctas = 16 * machine.multiprocessors();  // each ends with an atomic on one address
    visit(StripKernel{"find_peak", kernel.config}, Grid{lesser(ctas, few_ctas)});
    visit(StripKernel{"peak_to_scale", kernel.config}, Grid{1});
  }
  visit(kernel, Grid{ctas});
}

std::vector<KernelSource> sources_of(const QuantizeProblem& problem, const Machine& machine) {
  std::vector<KernelSource> sources;
  for_each_launch(problem, machine, [&](const auto& kernel, Grid /*unused*/) { sources.push_back(source_of(kernel)); });
  return sources;
}

template <class Kind>
void launch(const Queue& queue, const Kind& kernel, const Grid& grid, const QuantizeParams& params) {
  if (grid.ctas > 0) kernel_for<Kind>(queue, kernel, source_of).launch(queue, grid, params);
}

class Quantize final : public Family<QuantizeProblem> {
 public:
  Quantize() : Family({.name = "cuda_quantize"}) {}

  [[nodiscard]] std::vector<KernelSource> kernels(const QuantizeProblem& problem, int /*tile*/, int sm) const override {
    return for_any_cluster_limit(sm, [&](const Machine& machine) { return sources_of(problem, machine); });
  }

  [[nodiscard]] Planned<QuantizeProblem> plan(const QuantizeProblem& problem, const Machine& machine,
                                              const Offer& /*offer*/, int /*tile*/) const override {
    return {SimplePlan([&problem, machine] {
      const QuantizeParams& params = problem.params;
      const Queue& queue = *machine.queue();
      queue.clear(params.quantized.scale.data, params.quantized.bytes_to_clear());
      if (problem.find_tensor_scale) queue.clear(params.tensor_scale(), sizeof(float));
      for_each_launch(problem, machine,
                      [&](const auto& kernel, const Grid& grid) { launch(queue, kernel, grid, params); });
    })};
  }
};

}  // namespace

const Family<QuantizeProblem>& quantize_family() {
  static const Quantize family;
  return family;
}

void dequantize(const Queue& queue, const QuantizeParams& params) {
  if (is_integer_format(params.quantized.format)) {
    const int64_t runs = params.dense.count * ceil_div(params.dense.width, kIntegerRun);
    return launch_items<IntegerKernel>(queue, source_of, integer_kernel("dequantize", params), runs, params);
  }
  const StripKernel kernel = dequantizing_kernel(params);
  launch(queue, kernel, {strip_ctas(kernel.config.walk, params.dense)}, params);
}

KernelSource dequantize_kernel(const QuantizeParams& params) {
  if (is_integer_format(params.quantized.format)) return source_of(integer_kernel("dequantize", params));
  return source_of(dequantizing_kernel(params));
}

KernelSource widen_kernel(const GemmOperand& from, DType to) { return source_of(widening_kernel(from, to)); }

void widen(const Queue& queue, const GemmOperand& from, const Rows& to) {
  const StripKernel kernel = widening_kernel(from, to.dtype);
  launch(queue, kernel, {strip_ctas(kernel.config.walk, to)}, {to, rows_to_widen(from)});
}

std::vector<KernelSource> quantize_catalog(int sm) {
  static uint8_t somewhere;  // no launch follows
  const Rows kinds[] = {{.width = 4096, .dtype = DType::kBFloat16},
                        {.data = &somewhere, .width = 4098, .column_stride = 2, .dtype = DType::kFloat16},
                        {.data = &somewhere, .width = 64, .column_stride = 8, .dtype = DType::kFloat32}};
  std::vector<KernelSource> sources;
  for (const Format format : kFloatFormats) {
    for (const Rows& dense : kinds) {
      const QuantizeParams params{dense, {.format = format}};
      const bool finds = info_of(format).has_global_scale || info_of(format).one_scale_per_tensor();
      for (const KernelSource& source : sources_of({params, finds}, Machine(sm))) sources.push_back(source);
      sources.push_back(dequantize_kernel(params));
    }
  }
  for (const std::string_view function : {"quantize", "dequantize"}) {
    sources.push_back(source_of(IntegerKernel{function, Format::kInt4Block1x128, DType::kFloat16, true}));
    sources.push_back(source_of(IntegerKernel{function, Format::kInt8Row, DType::kFloat32, false}));
  }
  return sources;
}

}  // namespace falchion::detail::cuda
