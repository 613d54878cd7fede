#include "cuda/ops/gemm/reductions.hpp"

#include "common/params/gemm.hpp"
#include "common/params/quantize.hpp"
#include "core/strides.hpp"
#include "cuda/ops/literal.hpp"

namespace falchion::detail::cuda {

static_assert(greater(sizeof(PortableParams), sizeof(ProgramParams)) <= 4096, "a kernel's parameters may take 4 KB");

PlacedEpilogue::PlacedEpilogue(const GemmProblem& p, int patch_rows, WorkspaceParts& workspace)
    : Epilogue(p.epilogue()) {
  for (const Instruction& instruction : program) {
    if (!instruction.reduces()) continue;
    const ReducedAxes reduced = operands.reduced[instruction.operand];
    const Coord<3> extent(p.batches(), ceil_div(p.m(), reduced.rows ? patch_rows : 1),
                          ceil_div(p.n(), reduced.columns ? PortableTile::kPatchColumns : 1));
    const auto* const partials = reinterpret_cast<Word*>(workspace.take(extent.product() * int{sizeof(Word)}));
    const Rows destination = operands.rows(instruction.operand);
    reductions_.emplace_back(instruction, ReduceParams{partials, extent, reduced, destination, p.m()});
    operands.set(instruction.operand, rows_of(TensorSpan::contiguous(partials, DType::kInt32, {extent[2]})));
  }
}

void PlacedEpilogue::finish(const Queue& queue) const {
  for (const auto& [reduction, params] : reductions_) {
    kernel_for(queue, Instruction{reduction.op, reduction.type}, reduce_source)
        .launch(queue, {ceil_div(32 * params.elements(), kPlainThreads)}, params);
  }
}

KernelSource reduce_source(const Instruction& reduction) {
  const char* const kind = reduction.op == Op::kSum ? "sum_" : reduction.op == Op::kMax ? "max_" : "min_";
  return {.name = concat("falchion_reduce_", kind, reduction.type),
          .header = "gemm/epilogue/patch.cuh",
          .function = concat("gemm::reduce<", literal(Instruction{reduction.op, reduction.type}), ">"),
          .params = "ReduceParams",
          .threads = kPlainThreads};
}

void add_reduce_kernels(const std::vector<Instruction>& program, std::vector<KernelSource>& sources) {
  for (const Instruction& instruction : program) {
    if (instruction.reduces()) sources.push_back(reduce_source(instruction));
  }
}

}  // namespace falchion::detail::cuda
