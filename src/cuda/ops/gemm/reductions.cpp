#include "cuda/ops/gemm/reductions.hpp"

#include "common/params/quantize.hpp"
#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"

namespace falchion::detail::cuda {

Reductions::Reductions(const GemmProblem& p, Epilogue& epilogue, int patch_rows, WorkspaceParts& workspace) {
  for (const Instruction& instruction : epilogue.program) {
    if (!instruction.reduces()) continue;
    const Fold fold = epilogue.operands.fold[instruction.operand];
    const Coord<3> extent(p.batches(), ceil_div(p.m(), fold.rows ? patch_rows : 1),
                          ceil_div(p.n(), fold.columns ? PortableTile::kPatchColumns : 1));
    const auto* const partials = reinterpret_cast<Word*>(workspace.take(extent.product() * int{sizeof(Word)}));
    Rows& destination = epilogue.operands.tensor[instruction.operand];
    folds_.emplace_back(instruction, FoldParams{partials, extent, fold, destination, p.m()});
    destination = rows_of(TensorSpan::contiguous(partials, DType::kInt32, {extent[2]}));
  }
}

void Reductions::finish(const Queue& queue) const {
  for (const auto& [reduction, fold] : folds_) {
    kernel_for(queue, Instruction{reduction.op, reduction.type}, fold_source)
        .launch(queue, {ceil_div(32 * fold.elements(), kPlainThreads)}, fold);
  }
}

KernelSource fold_source(const Instruction& reduction) {
  return {.name = concat("falchion_fold_", reduction.op == Op::kSum ? "sum_" : "max_", reduction.type),
          .header = "gemm/epilogue/patch.cuh",
          .function = concat("gemm::fold<", literal(Instruction{reduction.op, reduction.type}), ">"),
          .params = "FoldParams",
          .threads = kPlainThreads};
}

void add_fold_kernels(const std::vector<Instruction>& program, std::vector<KernelSource>& sources) {
  for (const Instruction& instruction : program) {
    if (instruction.reduces()) sources.push_back(fold_source(instruction));
  }
}

}  // namespace falchion::detail::cuda
