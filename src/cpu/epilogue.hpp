// Interprets an epilogue's program, an instruction at a time over a stretch of a row.
#pragma once

#include <vector>

#include "core/gemm.hpp"

namespace falchion::detail::cpu {

class EpilogueInterpreter {
 public:
  explicit EpilogueInterpreter(const GemmProblem& problem);

  /// Takes `rows` rows of sums that lie `pitch` apart. Rows are counted through all the batches.
  void take(int64_t first_row, int64_t rows, const Word* sums, int64_t pitch);

  /// Combines the reductions' totals into their destinations.
  void finish() const;

 private:
  struct Stretch;

  template <Op O, DType D>
  void execute(const Instruction& instruction, const Stretch& stretch, Word* result);

  /// The sizes of a reduction's destination.
  [[nodiscard]] Coord<3> kept(int operand) const;

  Epilogue epilogue_;
  Coord<3> extent_;
  std::vector<double> totals_[kMaxEpilogueTensors];  // FP64 holds every FP32 and int32 value
  bool reduces_ = false;
};

}  // namespace falchion::detail::cpu
