#include "cuda/ops/gemm/portable/kernel.hpp"

#include "core/epilogue_builder.hpp"
#include "cuda/ops/gemm/reductions.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

std::string literal(const OperandConfig& f) {
  return concat("{.access = Access(", int(f.access), "), .along_k = ", cuda::literal(f.along_k),
                ", .element = ", cuda::literal(f.element), ", .scaled = ", cuda::literal(f.scaled),
                ", .scale = ", cuda::literal(f.scale), ", .format = ", cuda::literal(f.format),
                ", .has_zero_points = ", cuda::literal(f.has_zero_points),
                ", .value_type = ", cuda::literal(f.value_type), "}");
}

std::string literal(const PortableConfig& c) {
  return concat("PortableConfig{.compute_type = ComputeType(", int(c.compute_type), "), .a = ", literal(c.a),
                ", .b = ", literal(c.b), ", .tile = {.rows = ", c.tile.rows, ", .columns = ", c.tile.columns,
                ", .warps_down = ", c.tile.warps_down, ", .warps_across = ", c.tile.warps_across,
                "}, .activation = Activation(", int(c.activation), "), .grouped = ", cuda::literal(c.grouped),
                ", .rounds = ", cuda::literal(c.rounds), "}");
}

std::string label(const OperandConfig& f) {
  constexpr const char* kAccesses[] = {"async", "vector", "scalar", "packed"};
  const std::string element = !is_integer_format(f.format) ? concat(f.element)
                                                           : concat(info_of(f.format).name, '_', f.scale,
                                                                    f.has_zero_points ? "_zero_points" : "");
  return concat(element, '_', kAccesses[int(f.access)], f.along_k ? "" : "_down");
}

/// Every operation, on operands of every kind of type.
std::vector<Instruction> busy_program() {
  using enum DType;
  const auto tensor = [](DType dtype) { return Rows{.dtype = dtype}; };
  EpilogueBuilder builder;
  const auto integer = builder.apply(Op::kMultiply, builder.load(tensor(kInt8)), builder.number(0, kInt32));
  const auto half = builder.load(tensor(kFloat16));
  auto value = builder.apply(Op::kAdd, builder.accum(kFloat32), integer);
  for (int op = int(Op::kSubtract); op <= int(Op::kGelu); ++op) {
    value = builder.apply(Op(op), value, Op(op) < Op::kNegate ? half : value);
  }
  for (const DType type : {kBFloat16, kFloat8E4M3FN, kInt32}) builder.write(Op::kStore, value, tensor(type));
  builder.write(Op::kSum, value, tensor(kFloat32));
  builder.write(Op::kMin, value, tensor(kFloat16));
  builder.write(Op::kMax, integer, tensor(kInt32));
  return std::move(builder).finish().program;
}

}  // namespace

KernelSource portable_source(const PortableKernel& kernel) {
  constexpr const char* kComputeTypes[] = {"int8", "bfloat16", "float16", "tf32", "float32"};
  const auto& [compute_type, a, b, tile, activation, grouped, rounds] = kernel.config;
  return {.name = concat("falchion_portable_gemm_", grouped ? "grouped_" : "", label(a), '_', label(b), "_in_",
                         rounds ? "rounded_" : "", kComputeTypes[int(compute_type)], '_', tile.rows, 'x', tile.columns,
                         activation == Activation::kNone ? "" : concat('_', kActivationNames[int(activation)])),
          .header = "gemm/portable/gemm.cuh",
          .function = concat("gemm::portable<", literal(kernel.config), cuda::literal(kernel.program), ">"),
          .params = "PortableParams",
          .threads = tile.threads()};
}

std::vector<KernelSource> portable_gemm_catalog() {
  using enum DType;
  using enum Access;
  const auto dense = [](DType element, Access access, bool along_k = true) {
    return OperandConfig{access, along_k, element, false, {}, {}};
  };
  const auto scaled = [](Format format, Access access) {
    return OperandConfig{access, true, info_of(format).element, true, info_of(format).scale, format};
  };
  const PortableConfig configs[] = {
      {ComputeType::kInt8, dense(kInt8, kAsync), dense(kUint8, kScalar, false), {}},
      {ComputeType::kBFloat16, dense(kBFloat16, kAsync), dense(kBFloat16, kAsync, false), {}},
      {ComputeType::kBFloat16, dense(kFloat8E4M3FN, kVector), scaled(Format::kNvfp4, kPacked), {}},
      {ComputeType::kBFloat16, scaled(Format::kMxfp4, kVector), scaled(Format::kMxfp4, kScalar), {}},
      {ComputeType::kFloat16, dense(kFloat16, kScalar), dense(kFloat16, kScalar, false), {}},
      {ComputeType::kTf32, dense(kFloat16, kVector), scaled(Format::kMxfp8, kPacked), {}},
      {ComputeType::kFloat32, dense(kFloat32, kAsync), dense(kFloat32, kScalar, false), {}},
      {ComputeType::kTf32, dense(kFloat32, kAsync), dense(kFloat32, kAsync), {}, Activation::kGelu, false, true},
      {ComputeType::kBFloat16,
       dense(kBFloat16, kAsync),
       scaled(Format::kMxfp4, kPacked),
       {},
       Activation::kGptOssSwiglu,
       true},
  };
  std::vector<KernelSource> sources = {reduce_source({Op::kSum, kBFloat16}), reduce_source({Op::kMax, kInt32})};
  for (const PortableTile& tile : kPortableTiles) {
    for (PortableConfig config : configs) {
      config.tile = tile;
      const DType sums = config.compute_type == ComputeType::kInt8 ? kInt32 : kFloat32;
      sources.push_back(portable_source({with_fewest_warps(config), plain_epilogue(sums, {.dtype = sums}).program}));
    }
    const OperandConfig plain = dense(kBFloat16, kAsync);
    sources.push_back(
        portable_source({with_fewest_warps({ComputeType::kBFloat16, plain, plain, tile}), busy_program()}));
  }
  const OperandConfig integers[] = {{kPacked, true, kUint4x2, true, kBFloat16, Format::kInt4Block1x32, true, kBFloat16},
                                    {kScalar, true, kUint8, true, kFloat32, Format::kInt8Row, false, kBFloat16}};
  for (const OperandConfig& b : integers) {
    sources.push_back(portable_source({{ComputeType::kBFloat16, dense(kBFloat16, kAsync), b, kPortableTiles[2]},
                                       plain_epilogue(kFloat32, {.dtype = kBFloat16}).program}));
  }
  return sources;
}

}  // namespace falchion::detail::cuda
