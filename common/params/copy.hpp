// What the host tells the kernels that prepare a GEMM's operands.
#pragma once

#include "common/gemm/operand.hpp"
#include "common/params/quantize.hpp"

namespace falchion::detail {

/// All but the first store aligned pieces.
enum class CopyMethod : uint8_t {
  kElements,
  kVectors,      ///< and load them too
  kGatherAlong,  ///< neighbouring threads gather neighbouring pieces of a row
  kGatherDown,   ///< pairs of threads take neighbouring rows: a whole sector of each, from a column-major source
};

/// The work is a grid of elements or pieces, whose lines are rows, or for kGatherDown two columns of pieces.
struct CopyPlan {
  static constexpr int kPieceBytes = 16;

  CopyParams rows;
  CopyMethod method;
  int64_t lines;
  int64_t line_items;
};

struct CopyScalesParams {
  GemmOperand from;
  float* to;
  int64_t rows;  ///< of scales, in each matrix
  int64_t columns;
};

/// An MX operand, and the same as FP8 codes with a power of two for each kColumns.
struct AlignParams {
  static constexpr int kColumns = 128;

  QuantizedRows from;
  Rows codes;
  float* scales;
};

}  // namespace falchion::detail
