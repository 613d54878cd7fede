// What the host tells the portable GEMM: constants that it is compiled for, and arguments.
#pragma once

#include "common/gemm/epilogue.hpp"
#include "common/gemm/groups.hpp"
#include "common/gemm/operand.hpp"
#include "falchion/common/activation.hpp"

namespace falchion::detail {

/// The type in which both operands lie in shared memory, block scales applied, and are multiplied.
enum class ComputeType : uint8_t { kInt8, kBFloat16, kFloat16, kTf32, kFloat32 };

/// How an operand gets there.
enum class Access : uint8_t {
  kAsync,   ///< it is aligned and already of the compute type: cp.async copies it
  kVector,  ///< one load brings eight elements into registers, to be widened and scaled
  kScalar,  ///< the same with a load for each, at any strides
  kPacked,  ///< the same out of the packed layout
};

struct OperandConfig {
  Access access;
  bool along_k;  ///< memory runs along K rather than down the rows
  DType element;
  bool scaled;
  DType scale;
  Format format;  ///< if packed, or of an integer format
  bool has_zero_points = false;
  DType value_type = DType::kFloat32;  ///< of an integer format

  bool operator==(const OperandConfig&) const = default;
};

struct PortableTile {
  /// In the epilogue a warp takes a patch of the tile, in which each lane has a column.
  static constexpr int kPatchColumns = 32;

  int rows;
  int columns;
  int warps_down;
  int warps_across;

  bool operator==(const PortableTile&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int threads() const { return 32 * warps_down * warps_across; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int patch_rows() const { return rows * columns / threads(); }
};

/// A stage holds 128 bytes of each row of the tile, A's and then B's. Three of the largest fit the 99 KiB of Ada and
/// of consumer Blackwell.
struct PortableConfig {
  static constexpr int kStages = 3;
  static constexpr int kRowBytes = 128;
  static constexpr int kRunElements = 8;  ///< that share one scale load

  ComputeType compute_type;
  OperandConfig a;
  OperandConfig b;
  PortableTile tile;
  Activation activation = Activation::kNone;
  bool grouped = false;
  bool rounds = false;  ///< the compute type is TF32, and the operands have more digits than it

  bool operator==(const PortableConfig&) const = default;

  /// Whether A may have global scales. Dense tokens have them only inside a mixture of experts.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool scales_rows() const { return a.scaled || grouped; }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int element_bytes() const {
    return compute_type == ComputeType::kInt8 ? 1 : compute_type < ComputeType::kTf32 ? 2 : 4;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int step_columns() const { return kRowBytes / element_bytes(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_bytes() const {
    return (tile.rows + tile.columns) * kRowBytes;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int shared_bytes() const { return kStages * stage_bytes(); }
};

struct PortableParams {
  GemmOperand a;
  GemmOperand b;
  /// A reduction's tensor here holds its partial results, one for each patch along a reduced axis.
  EpilogueOperands epilogue;
  Rows bias;
  GroupOffsets groups;
  int tiles_down;  ///< of one batch. For groups it is the most that any offsets can need
  float swiglu_limit;
};

/// The second half of a reduction, which combines the partial results in a fixed order.
struct ReduceParams {
  const Word* partials;
  Coord<3> extent;  ///< of the partial results
  ReducedAxes reduced;
  Rows destination;
  int64_t m;

  /// How many partial results go into one element, along each axis.
  [[nodiscard]] FALCHION_HOST_DEVICE Coord<3> reduced_extent() const {
    return {reduced.batches ? extent[0] : 1, reduced.rows ? extent[1] : 1, reduced.columns ? extent[2] : 1};
  }
  [[nodiscard]] FALCHION_HOST_DEVICE int64_t elements() const { return extent.product() / reduced_extent().product(); }
};

}  // namespace falchion::detail
