// What the registry knows of a kind of GPU kernel.
#pragma once

#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "core/check.hpp"
#include "cuda/ops/machine.hpp"
#include "cuda/ops/plan.hpp"

namespace falchion::detail::cuda {

/// Rows and columns of the result that a CTA computes. Zeros if it has no tile.
using TileShape = std::array<int, 2>;

/// Leaves the choice of tile to the family.
inline constexpr int kBestTile = -1;

struct FamilyInfo {
  std::string_view name;
  int sm = 80;
  bool later_too = true;  ///< or `sm` alone
  std::string_view instruction = {};
  std::vector<TileShape> tiles = {TileShape{}};

  [[nodiscard]] bool runs_on(int target) const { return later_too ? target >= sm : target == sm; }

  [[nodiscard]] std::string name_with(int tile) const {
    if (tile == kBestTile || tiles.size() == 1) return std::string(name);
    return concat(name, '_', tiles[tile][0], 'x', tiles[tile][1]);
  }
};

/// Why a problem cannot be run, with its values. It is put into words only when someone asks, because a warm call may
/// be refused by one family on its way to the next.
template <class Problem>
using Refusal = std::string (*)(const Problem&);

/// A plan, unless there is a refusal.
template <class Problem>
struct Planned {
  AnyPlan plan;
  Refusal<Problem> refusal = nullptr;
};

/// One operator for each tile.
template <class Problem>
class Family {
 public:
  explicit Family(FamilyInfo info) : info_(std::move(info)) {}
  virtual ~Family() = default;

  [[nodiscard]] const FamilyInfo& info() const { return info_; }

  /// The fastest plan that the offer allows, or if there is none the one that needs least. Sizing a workspace,
  /// launching and explaining all read it. For a problem with nothing to write only the refusal counts.
  [[nodiscard]] virtual Planned<Problem> plan(const Problem& problem, const Machine& machine, const Offer& offer,
                                              int tile) const = 0;

  // These two are only for a problem that the family takes, and that has something to write.

  /// The plans among which a tuning file may choose, the cost model's choice first.
  [[nodiscard]] virtual std::vector<AnyPlan> candidates(const Problem& /*problem*/, const Machine& /*machine*/,
                                                        void* /*workspace*/) const {
    return {};
  }

  /// The indices of the tiles that have a plan, the fastest first.
  [[nodiscard]] virtual std::vector<int> rank(const Problem& /*problem*/, const Machine& /*machine*/) const {
    return {0};
  }

  /// What a plan may launch for this problem with any number of rows, on any machine of this compute capability.
  /// A tile that plan() refuses for these rows may still serve others.
  [[nodiscard]] virtual std::vector<KernelSource> kernels(const Problem& problem, int tile, int sm) const = 0;

 private:
  FamilyInfo info_;
};

}  // namespace falchion::detail::cuda
