#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"

#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"

namespace falchion::detail::cuda {

Fp8Prepass::Fp8Prepass(const GemmOperand& packed, WorkspaceParts& workspace)
    : operand_{.data = padded_rows(packed.rows, packed.columns, to_fp8_type(packed.format)),
               .scale = padded_rows(packed.rows, 1, DType::kFloat32),
               .rows = packed.rows,
               .columns = packed.columns,
               .block = {.columns = packed.columns},
               .scaled = true} {
  const int64_t pitch = operand_.data.level[0].stride;
  operand_.data.data = workspace.take(packed.rows * pitch);
  operand_.scale.level[0].stride = sizeof(float);
  operand_.scale.data = workspace.take(packed.rows * int{sizeof(float)});
  params_ = {.packed = packed.data.data,
             .layout = packed.packed_layout(),
             .codes = operand_.data.data,
             .pitch = pitch,
             .scales = reinterpret_cast<float*>(operand_.scale.data),
             .all_fit = reinterpret_cast<int*>(workspace.take(sizeof(int)))};
}

void Fp8Prepass::prepare(const Queue& queue) const {
  const PackedLayout& layout = params_.layout;
  kernel_for(queue, layout.format, fp8_prepass_source)
      .launch(queue, {layout.groups() * ceil_div(layout.steps() / 2, Fp8PrepassParams::kKBlocks)}, params_);
}

KernelSource fp8_prepass_source(const Format& format) {
  return {.name = concat("falchion_fp8_prepass_", info_of(format).name),
          .header = "gemm/sm90/fp8_prepass.cuh",
          .function = concat("gemm::fp8_prepass<", literal(format), ">"),
          .params = "Fp8PrepassParams",
          .threads = kGroupLanes};
}

}  // namespace falchion::detail::cuda
