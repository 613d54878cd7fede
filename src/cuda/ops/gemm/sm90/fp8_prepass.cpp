#include "cuda/ops/gemm/sm90/fp8_prepass.hpp"

#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"

namespace falchion::detail::cuda {

PrefoldedWeights::PrefoldedWeights(const Factor& packed, WorkspaceParts& workspace)
    : factor_{.data = padded_rows(packed.rows, packed.columns, folded_type(packed.format)),
              .scale = padded_rows(packed.rows, 1, DType::kFloat32),
              .rows = packed.rows,
              .columns = packed.columns,
              .block = {.columns = packed.columns},
              .scaled = true} {
  const int64_t pitch = factor_.data.level[0].stride;
  factor_.data.data = workspace.take(packed.rows * pitch);
  factor_.scale.level[0].stride = sizeof(float);
  factor_.scale.data = workspace.take(packed.rows * int{sizeof(float)});
  params_ = {.packed = packed.data.data,
             .layout = packed.packed_layout(),
             .codes = factor_.data.data,
             .pitch = pitch,
             .scales = reinterpret_cast<float*>(factor_.scale.data),
             .all_fold = reinterpret_cast<int*>(workspace.take(sizeof(int)))};
}

void PrefoldedWeights::prepare(const Queue& queue) const {
  const PackedLayout& layout = params_.layout;
  kernel_for(queue, layout.format, prefold_source)
      .launch(queue, {layout.groups() * ceil_div(layout.steps() / 2, PrefoldParams::kSpans)}, params_);
}

KernelSource prefold_source(const Format& format) {
  return {.name = concat("falchion_prefold_", info_of(format).name),
          .header = "gemm/sm90/fp8_prepass.cuh",
          .function = concat("gemm::prefold<", literal(format), ">"),
          .params = "PrefoldParams",
          .threads = kGroupLanes};
}

}  // namespace falchion::detail::cuda
