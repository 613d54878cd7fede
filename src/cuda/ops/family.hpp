// What the registry knows of a kind of GPU kernel.
#pragma once

#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda/runtime/kernel.hpp"
#include "falchion/common/base.hpp"

namespace falchion::detail::cuda {

/// Rows and columns of the result that a CTA computes. Zeros if it has no tile.
using TileShape = std::array<int, 2>;

struct FamilyInfo {
  std::string_view name;
  int sm = 80;
  bool later_too = true;  ///< or `sm` alone
  std::string_view instruction = {};
  std::vector<TileShape> tiles = {TileShape{}};

  [[nodiscard]] bool runs_on(int target) const { return later_too ? target >= sm : target == sm; }
};

/// Leaves the choice of tile to the family, which makes it faster than rank() would.
inline constexpr int kBestTile = -1;

/// One operator for each tile. A problem with nothing to write is never ranked,
/// given workspace or run.
template <class Problem>
class Family {
 public:
  explicit Family(FamilyInfo info) : info_(std::move(info)) {}
  virtual ~Family() = default;

  [[nodiscard]] const FamilyInfo& info() const { return info_; }

  /// Why the tile cannot run the problem, or for kBestTile why none can; or null.
  [[nodiscard]] virtual const char* obstacle(const Problem& /*problem*/, int /*tile*/) const { return nullptr; }

  /// The indices of the tiles with no obstacle, the fastest first. With no queue, the ranking is for an H100.
  [[nodiscard]] virtual std::vector<int> rank(const Problem& /*problem*/, const Queue* /*queue*/) const { return {0}; }

  /// Enough for kBestTile on any GPU, if that is what is asked about.
  [[nodiscard]] virtual int64_t workspace_bytes(const Problem& /*problem*/, int /*tile*/) const { return 0; }

  /// What run() may launch for this problem, or for another that differs only in its number of rows.
  [[nodiscard]] virtual std::vector<KernelSource> kernels(const Problem& problem, int tile, int sm) const = 0;

  virtual void run(const Queue& queue, const Problem& problem, int tile, void* workspace) const = 0;

 private:
  FamilyInfo info_;
};

/// Hands out aligned parts of a workspace that may start anywhere. Over a null workspace it only counts.
class WorkspaceParts {
 public:
  explicit WorkspaceParts(void* workspace)
      : base_(static_cast<uint8_t*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kAlignment) {}

  uint8_t* take(int64_t bytes) {
    const int64_t offset = std::exchange(taken_, taken_ + round_up(bytes, kAlignment));
    return base_ ? base_ + offset : nullptr;
  }

  [[nodiscard]] int64_t bytes_needed() const { return taken_ == 0 ? 0 : taken_ + kAlignment; }

 private:
  static constexpr int64_t kAlignment = 256;

  uint8_t* base_;
  int64_t taken_ = 0;
};

}  // namespace falchion::detail::cuda
