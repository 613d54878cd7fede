// The Ampere GEMM's tiles and schedules, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "common/params/ampere.hpp"
#include "cuda/ops/family.hpp"

namespace falchion::detail::cuda {

/// All that the choice depends on.
struct AmpereShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;
  int groups = 0;
  DType tokens;
  GemmSide weights;
  bool batch_invariant = false;
  bool may_cut = false;  ///< there is room for partial sums

  bool operator==(const AmpereShape&) const = default;

  /// As tuning files have it: all but the tokens.
  [[nodiscard]] std::string name() const;
};

std::vector<TileShape> ampere_tiles();

/// With as many stages as pay, and as the machine has room for. Some tiles do not suit some shapes, whatever their
/// tokens.
std::optional<AmpereConfig> ampere_config(const AmpereShape& shape, int tile, const Machine& machine);
std::string kernel_name(const AmpereConfig& config);

struct AmpereSchedule {
  AmpereConfig config;
  int tile;
  int64_t token_tiles;  ///< of a matrix. For groups it is the most that any offsets can need
  int64_t row_tiles;
  int64_t tiles;
  int64_t depth;  ///< K in stages
  int resident;   ///< CTAs on an SM
  int64_t ctas;
  int64_t whole_tiles;
  int64_t share = 0;  ///< the stages of the other tiles that each CTA takes
  int64_t split = 1;  ///< under split-K, the CTAs that share each tile
  float microseconds = 0;

  [[nodiscard]] std::string name() const;
};

/// Those with this tile, or with any, the fastest first.
std::vector<AmpereSchedule> ampere_schedules(const AmpereShape& shape, int tile, const Machine& machine);

/// The tuning file's choice among them, or else the first. A thread remembers its answers.
std::optional<AmpereSchedule> best_ampere_schedule(const AmpereShape& shape, int tile, const Machine& machine);

}  // namespace falchion::detail::cuda
