// What a thread has worked out for one GPU. A model has few shapes, and a warm call should not rank plans again.
#pragma once

#include <unordered_map>

#include "cuda/ops/family.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"
#include "cuda/ops/gemm/sm90/tuning.hpp"

namespace falchion::detail::cuda {

inline TileShape tile_shape(const GemmTile& tile) { return {tile.tokens(), tile.weight_rows()}; }

class Planner {
 public:
  static Planner& of(const Queue& queue);
  explicit Planner(const Queue& queue);

  [[nodiscard]] const GemmMachine& machine() const { return machine_; }

  /// Among the plans with a tile, of which there must be one, or for zeros among all. A tuned plan comes first.
  /// The reference holds until the next call.
  const GemmPlan& best(const GemmShape& shape, TileShape tile);

 private:
  static constexpr size_t kMostAnswers = 2048;

  using Question = std::pair<GemmShape, TileShape>;
  struct Hash {
    size_t operator()(const Question& question) const;
  };

  std::string gpu_name_;
  GemmMachine machine_;
  Tuning tuning_{Tuning::default_file()};
  std::unordered_map<Question, GemmPlan, Hash> answers_;
};

}  // namespace falchion::detail::cuda
