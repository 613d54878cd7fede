#include "cuda/ops/gemm/sm90/kernel.hpp"

#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

std::string literal(const GemmConfig& c) {
  return concat("GemmConfig{.left = ", cuda::literal(c.left), ", .right = ", cuda::literal(c.right),
                ", .tile = {.width = ", c.tile.width, ", .warpgroups = ", c.tile.warpgroups,
                ", .resident = ", c.tile.resident, ", .tokens_left = ", cuda::literal(c.tile.tokens_left),
                "}, .store = GemmStore(", int(c.store), "), .out = ", cuda::literal(c.out),
                ", .activation = Activation(", int(c.activation), "), .grouped = ", cuda::literal(c.grouped),
                ", .stream_k = ", cuda::literal(c.stream_k), ", .long_sums = ", cuda::literal(c.long_sums), "}");
}

/// Between them they have each size of block and of code, each type of scale, and zero points or none.
std::vector<GemmSide> integer_sides() {
  constexpr DType kScales[] = {DType::kFloat16, DType::kFloat32, DType::kBFloat16};
  std::vector<GemmSide> sides;
  sides.reserve(std::size(kIntegerFormats));
  for (const Format format : kIntegerFormats) {
    sides.push_back(GemmSide::packed({format, 0, 0, kScales[sides.size() % 3], sides.size() % 2 == 0}));
  }
  return sides;
}

/// Each pair of operands that has a main loop or a feed of its own.
std::vector<GemmShape> catalog_shapes() {
  using enum DType;
  using enum StageScales;
  const auto tile = [](DType element, StageScales scales = kNone) {
    return GemmSide{Feed::kTile, element, {}, scales};
  };
  const auto packed = [](Format format) { return GemmSide::packed({format}); };
  const GemmSide bf16 = tile(kBFloat16);
  const GemmSide down{Feed::kTransposed, kFloat16, {}, kNone};
  const GemmSide fp8 = tile(kFloat8E4M3FN, kEach);
  const GemmSide squares = tile(kFloat8E4M3FN, kShared);
  const GemmSide scaled_bf16 = tile(kBFloat16, kEach);  // FP8 tokens, widened

  std::vector<GemmShape> shapes;
  const auto add = [&](GemmSide x, GemmSide w) {
    const DType out = is_integer(x.element) ? kInt32 : is_floating(x.element) ? x.element : kBFloat16;
    shapes.push_back(
        {.x = x, .w = w, .out = out, .store = bytes_of(out) == 2 ? GemmStore::kStaged : GemmStore::kDirect});
  };
  // FP16 tokens change only constants in the decoders, so one type of element stands for them.
  for (const Format format : kFormatsWhere<has_float_decoder>) {
    add(info_of(format).element == kFloat8E4M3FN ? tile(kFloat16) : bf16, packed(format));
  }
  add(bf16, bf16);
  add(down, down);
  add(tile(kFloat32), tile(kFloat32));
  add(tile(kUint8), tile(kInt8));
  add(tile(kFloat8E5M2), tile(kFloat8E4M3FN));
  add(fp8, squares);
  add(fp8, fp8);
  add(fp8, tile(kFloat8E5M2));
  for (const Format format : kFormatsWhere<decodes_to_fp8>) {
    if (info_of(format).element != kFloat8E5M2) add(fp8, packed(format));  // it shares E4M3's loop
  }
  add(bf16, squares);
  for (const Format format : kFormatsWhere<has_float_decoder>) {
    if (!info_of(format).is_mx()) add(scaled_bf16, packed(format));
  }
  add(scaled_bf16, bf16);
  add(bf16, tile(kFloat8E4M3FN));
  const auto add_long = [&](GemmSide w) {
    add(tile(kFloat8E4M3FN), w);
    shapes.back().may_sum_long = true;
  };
  add_long(tile(kFloat8E4M3FN));
  for (const Format format : kFormatsWhere<is_exact_in_fp8>) add_long(packed(format));
  const GemmSide int4 = GemmSide::packed({Format::kInt4Block1x128, 0, 0, kBFloat16, true});
  add(bf16, int4);
  add_long(int4);
  return shapes;
}

}  // namespace

std::string literal(const GemmSide& s) {
  return concat("GemmSide{.feed = Feed(", int(s.feed), "), .element = ", literal(s.element),
                ", .format = ", literal(s.format), ", .scales = StageScales(", int(s.scales),
                "), .scale = ", literal(s.scale), ", .has_zero_points = ", literal(s.has_zero_points), "}");
}

KernelSource hopper_source(const HopperKernel& kernel) {
  const GemmConfig& config = kernel.config;
  const bool plain = config.store != GemmStore::kProgram;
  return {.name = kernel_name(config),
          .header = plain ? "gemm/sm90/gemm.cuh" : "gemm/sm90/program.cuh",
          .function = concat(plain ? "gemm::hopper<" : "gemm::hopper_with_program<", literal(config),
                             cuda::literal(kernel.program), ">"),
          .params = plain ? "GemmParams" : "ProgramParams",
          .threads = config.registers().threads,
          .resident = config.registers().resident};
}

/// Every tile of every pair. The other variants take turns, so that each pair has them all on some tile.
std::vector<KernelSource> hopper_gemm_catalog() {
  std::vector<KernelSource> sources = {probe_source()};
  for (const Format format : kFormatsWhere<has_float_decoder>) {
    sources.push_back(fp8_prepass_source(GemmSide::packed({format})));
  }
  // The other integer weights differ only in their decoders, so one tile stands for each.
  for (const GemmSide& w : integer_sides()) {
    sources.push_back(fp8_prepass_source(w));
    for (const DType x : {DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3FN}) {
      const GemmShape shape{
          .x = {Feed::kTile, x}, .w = w, .out = DType::kBFloat16, .store = GemmStore::kStaged, .may_sum_long = true};
      if (const auto config = config_for(shape, {bytes_of(x) == 2 ? 256 : 192, 2, 1}))
        sources.push_back(hopper_source({*config}));
    }
  }
  for (int turn = 0; const GemmShape& plain : catalog_shapes()) {
    for (const GemmTile& tile : gemm_tiles()) {
      GemmShape shape = plain;
      shape.may_stream = true;
      const int variant = turn++ % 7;
      if (!is_integer(shape.out)) {
        if (variant == 2) shape.activation = Activation::kGelu;
        if (variant == 3) shape.activation = Activation::kGptOssSwiglu;
        if (variant == 3 || variant == 4) shape.groups = 1;
      }
      if (variant == 5) shape.store = GemmStore::kProgram;
      std::optional<GemmConfig> config = config_for(shape, tile,
                                                    variant == 1   ? KCut::kCluster
                                                    : variant == 6 ? KCut::kStream
                                                                   : KCut::kNone);
      if (!config) config = config_for(plain, tile);
      if (!config) continue;
      const DType sums = is_integer(shape.out) ? DType::kInt32 : DType::kFloat32;
      const std::vector<Instruction> program = {{Op::kAccum, sums}, {Op::kStore, sums}};
      sources.push_back(hopper_source({*config, config->store == GemmStore::kProgram ? program : decltype(program){}}));
    }
  }
  return sources;
}

}  // namespace falchion::detail::cuda
