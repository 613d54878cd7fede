// Act-order on a GPU. It wraps every family of GEMM, so that none of them needs to know of it.
#include "core/column_order.hpp"

#include <deque>
#include <memory>

#include "cuda/ops/literal.hpp"
#include "cuda/ops/operators.hpp"

namespace falchion::detail::cuda {
namespace {

KernelSource gather_source(const int& bytes) {
  return {.name = concat("falchion_gather_columns_", 8 * bytes, "bit"),
          .header = "gather.cuh",
          .function = concat("gather_columns<", bytes, ">"),
          .params = "GatherParams",
          .threads = GatherParams::kThreads,
          .resident = 3,
          .makes_room = true};
}

/// The gathered tokens come first in the workspace, and the product has the rest.
struct Gathering {
  WorkspaceParts parts;
  GatheredProduct gathered;

  Gathering(const GemmProblem& problem, void* workspace)
      : parts(workspace), gathered(problem, parts.take(GatheredProduct::bytes_for(problem))) {}
};

class GatherFirst final : public Plan {
 public:
  /// `product` is a plan of the gathered problem.
  GatherFirst(std::shared_ptr<const Gathering> gathering, AnyPlan product, const Queue* queue)
      : gathering_(std::move(gathering)), product_(std::make_unique<AnyPlan>(std::move(product))), queue_(queue) {}

  [[nodiscard]] int64_t workspace_bytes() const override {
    WorkspaceParts all = gathering_->parts;
    all.take((*product_)->workspace_bytes());
    return all.bytes_needed();
  }
  [[nodiscard]] PlanSummary summary() const override { return (*product_)->summary(); }

  void run() const override {
    const GatherParams& params = gathering_->gathered.gather;
    const int bytes = bytes_of(params.to.dtype);
    const Grid grid{params.to.count, 1, params.staged ? int(params.to.width * bytes) : 0};
    kernel_for(*queue_, bytes, gather_source).launch(*queue_, grid, params);
    (*product_)->run();
  }

 private:
  std::shared_ptr<const Gathering> gathering_;
  std::unique_ptr<AnyPlan> product_;
  const Queue* queue_;
};

class WithColumnOrder final : public Family<GemmProblem> {
 public:
  explicit WithColumnOrder(const Family& family) : Family(family.info()), family_(family) {}

  [[nodiscard]] Planned<GemmProblem> plan(const GemmProblem& p, const Machine& machine, const Offer& offer,
                                          int tile) const override {
    if (!gathers(p)) return family_.plan(p, machine, offer, tile);
    const auto gathering = std::make_shared<const Gathering>(p, offer.data);
    auto [product, refusal] = family_.plan(gathering->gathered.product, machine, gathering->parts.rest_of(offer), tile);
    if (refusal) return {.refusal = refusal};
    return {GatherFirst(gathering, std::move(product), machine.queue())};
  }

  [[nodiscard]] std::vector<AnyPlan> candidates(const GemmProblem& p, const Machine& machine,
                                                void* workspace) const override {
    if (!gathers(p)) return family_.candidates(p, machine, workspace);
    const auto gathering = std::make_shared<const Gathering>(p, workspace);
    std::vector<AnyPlan> plans =
        family_.candidates(gathering->gathered.product, machine, gathering->parts.rest_of({}).data);
    for (AnyPlan& plan : plans) plan = GatherFirst(gathering, std::move(plan), machine.queue());
    return plans;
  }

  [[nodiscard]] std::vector<int> rank(const GemmProblem& p, const Machine& machine) const override {
    return family_.rank(gathers(p) ? GatheredProduct(p, nullptr).product : p, machine);
  }

  [[nodiscard]] std::vector<KernelSource> kernels(const GemmProblem& p, int tile, int sm) const override {
    if (!p.b.integers.has_column_order) return family_.kernels(p, tile, sm);
    std::vector<KernelSource> sources = family_.kernels(GatheredProduct(p, nullptr).product, tile, sm);
    sources.push_back(gather_source(bytes_of(p.a.data.dtype)));
    return sources;
  }

 private:
  static bool gathers(const GemmProblem& p) { return p.b.integers.has_column_order && !p.is_empty() && p.k() > 0; }

  const Family& family_;
};

}  // namespace

std::vector<const Family<GemmProblem>*> with_column_order(std::vector<const Family<GemmProblem>*> families) {
  static std::deque<WithColumnOrder> wrappers;
  for (const Family<GemmProblem>*& family : families) family = &wrappers.emplace_back(*family);
  return families;
}

std::vector<KernelSource> column_order_catalog() { return {gather_source(2), gather_source(4)}; }

}  // namespace falchion::detail::cuda
