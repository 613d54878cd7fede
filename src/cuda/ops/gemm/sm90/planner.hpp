// What a thread has worked out for one machine. A model has few shapes, and a warm call should not rank plans again.
#pragma once

#include <unordered_map>

#include "cuda/ops/family.hpp"
#include "cuda/ops/gemm/sm90/plan.hpp"
#include "cuda/ops/gemm/tuning.hpp"

namespace falchion::detail::cuda {

class Planner {
 public:
  static Planner& of(const Machine& machine);
  explicit Planner(const Machine& machine);

  [[nodiscard]] const GemmMachine& machine() const { return machine_; }

  /// Among the plans with a tile, or for zeros among all. A tuned plan comes first. Some tiles have none.
  std::optional<GemmPlan> best(const GemmShape& shape, TileShape tile);

 private:
  static constexpr size_t kMostAnswers = 2048;

  using Question = std::pair<GemmShape, TileShape>;
  struct Hash {
    size_t operator()(const Question& question) const;
  };

  std::string name_;
  GemmMachine machine_;
  Tuning tuning_;
  std::unordered_map<Question, std::optional<GemmPlan>, Hash> answers_;
};

}  // namespace falchion::detail::cuda
