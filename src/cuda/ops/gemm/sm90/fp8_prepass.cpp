#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"

#include "core/strides.hpp"
#include "cuda/ops/gemm/sm90/kernel.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"

namespace falchion::detail::cuda {

GemmOperand fp8_rows(const GemmOperand& like, DType element, WorkspaceParts& workspace) {
  const int64_t count = like.matrices * like.rows;
  GemmOperand operand{.data = padded_rows(count, like.columns, element),
                      .scale = padded_rows(count, 1, DType::kFloat32),
                      .matrices = like.matrices,
                      .rows = like.rows,
                      .columns = like.columns,
                      .block = {.columns = like.columns},
                      .scaled = true};
  operand.data.data = workspace.take(count * operand.data.level[0].stride);
  operand.scale.level[0].stride = sizeof(float);
  operand.scale.data = workspace.take(count * int{sizeof(float)});
  return operand;
}

Fp8Prepass::Fp8Prepass(const GemmOperand& packed, WorkspaceParts& workspace)
    : operand_(fp8_rows(packed, to_fp8_type(packed.format), workspace)),
      params_{.packed = packed.data.data,
              .layout = packed.packed_layout(),
              .global_scale = {packed.global_scale.data, packed.global_scale.level[0].stride},
              .codes = operand_.data.data,
              .pitch = operand_.data.level[0].stride,
              .scales = reinterpret_cast<float*>(operand_.scale.data),
              .all_fit = reinterpret_cast<int*>(workspace.take(sizeof(int)))} {}

void Fp8Prepass::prepare(const Queue& queue) const {
  const PackedLayout& layout = params_.layout;
  kernel_for(queue, GemmSide::packed(layout), fp8_prepass_source)
      .launch(queue, {layout.groups() * ceil_div(layout.steps() / 2, Fp8PrepassParams::kKBlocks)}, params_);
}

KernelSource fp8_prepass_source(const GemmSide& weights) {
  return {.name = concat("falchion_fp8_prepass_", label(weights)),
          .header = "gemm/sm90/fp8_prepass.cuh",
          .function = concat("gemm::fp8_prepass<", literal(weights), ">"),
          .params = "Fp8PrepassParams",
          .threads = kGroupLanes};
}

}  // namespace falchion::detail::cuda
