#include "cuda/ops/gemm/sm80/kernel.hpp"

#include "cuda/ops/gemm/sm80/plan.hpp"
#include "cuda/ops/gemm/sm90/kernel.hpp"
#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

std::string literal(const AmpereTile& t) {
  return concat("{.tokens = ", t.tokens, ", .rows = ", t.rows, ", .warp_tokens = ", t.warp_tokens,
                ", .warp_rows = ", t.warp_rows, ", .steps = ", t.steps, ", .resident = ", t.resident, "}");
}

/// Each kind of weights. Integers have the types of scale, and zero points, in turn.
std::vector<GemmSide> catalog_weights() {
  using enum DType;
  using enum StageScales;
  std::vector<GemmSide> kinds = {{Feed::kTile, kBFloat16, {}, kNone},
                                 {Feed::kTile, kFloat8E4M3FN, {}, kNone},
                                 {Feed::kTile, kFloat8E4M3FN, {}, kEach},
                                 {Feed::kTile, kFloat8E5M2, {}, kNone}};
  constexpr DType kScales[] = {kFloat32, kFloat16, kBFloat16};
  for (int turn = 0; const Format format : kFormatsWhere<has_decoder>) {
    const bool zero_points = is_integer_format(format) && turn % 2 == 0;
    kinds.push_back(GemmSide::packed({format, 0, 0, kScales[turn % 3], zero_points}));
    turn += int{is_integer_format(format)};
  }
  return kinds;
}

}  // namespace

KernelSource ampere_source(const AmpereConfig& c) {
  return {.name = kernel_name(c),
          .header = "gemm/sm80/gemm.cuh",
          .function = concat("gemm::sm80::ampere<AmpereConfig{.tokens = ", cuda::literal(c.tokens),
                             ", .weights = ", cuda::literal(c.weights), ", .tile = ", literal(c.tile),
                             ", .stages = ", c.stages, ", .grouped = ", cuda::literal(c.grouped), "}>"),
          .params = "AmpereParams",
          .threads = c.tile.threads(),
          .resident = c.tile.resident};
}

/// Every tile of every kind of weights. The tokens' type and groups take turns.
std::vector<KernelSource> ampere_gemm_catalog(int sm) {
  std::vector<KernelSource> sources;
  for (int first = 0; const GemmSide& weights : catalog_weights()) {
    for (int tile = 0; tile < std::ssize(ampere_tiles()); ++tile) {
      const int turn = first + tile;
      const DType tokens = turn % 2 == 0 || weights.element == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
      const auto config =
          ampere_config({.groups = turn % 3 / 2, .tokens = tokens, .weights = weights}, tile, Machine(sm));
      if (config) sources.push_back(ampere_source(*config));
    }
    ++first;
  }
  return sources;
}

}  // namespace falchion::detail::cuda
