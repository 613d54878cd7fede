// What the steps before and after a mixture of experts' two products are told.
#pragma once

#include "common/formats/rows.hpp"
#include "common/gemm/groups.hpp"

namespace falchion::detail {

/// A *slot* is one of a token's choices: slot s is choice s % top_k of token s / top_k. Slots are sorted by expert,
/// stably, and a slot's *position* in that order is its row in both products.
struct MoeParams {
  static constexpr int kThreads = 256;
  /// Up to this many slots, a CTA finds its slot's position by looking at all the others.
  static constexpr int kMostCompared = 4 * kThreads;
  static constexpr int kSkipped = -1;  ///< the position of a slot whose id names no expert

  Rows x;
  Rows ids;
  Rows weights;
  Rows out;
  Rows gathered;   ///< x's rows by position. These and the next start on multiples of 16 bytes, and are padded to them
  Rows projected;  ///< the second product's, of projected_type()
  int32_t* positions = nullptr;
  int32_t* ends = nullptr;  ///< of each expert's positions
  /// [expert][segment]: how many of a segment's slots go to that expert or a lower one.
  int32_t* counts = nullptr;
  int32_t* starts = nullptr;  ///< [expert][segment]: the position of the first of the segment's slots that go there
  int experts = 0;
  int top_k = 0;
  int slots = 0;
  bool weights_on_input = false;
  float* input_weights = nullptr;  ///< then each position's weight, which the first product applies

  /// FP16 has too little range for an expert's result before its weight, or for the activation before `down`.
  FALCHION_HOST_DEVICE static constexpr DType projected_type(DType x) {
    return x == DType::kFloat16 ? DType::kFloat32 : x;
  }

  /// More slots than kMostCompared are first counted in segments, at most one for each thread of a CTA.
  [[nodiscard]] FALCHION_HOST_DEVICE int segment_slots() const { return greater(ceil_div(slots, kThreads), 128); }
  [[nodiscard]] FALCHION_HOST_DEVICE int segments() const {
    return slots <= kMostCompared ? 0 : ceil_div(slots, segment_slots());
  }

  [[nodiscard]] FALCHION_HOST_DEVICE const uint8_t* id_address(int slot) const {
    return ids.row(slot / top_k) + slot % top_k * ids.column_stride;
  }
};

/// From FP32 rows to FP16, each under a power of two of its own. Rows start on multiples of 16 bytes, and are padded.
struct RescaleParams {
  Rows from;
  Rows to;
  float* scales = nullptr;
  GroupOffsets groups;  ///< rows past the last were never written, and are left alone

  [[nodiscard]] FALCHION_HOST_DEVICE int rows() const { return groups.ends[groups.groups - 1]; }

  /// Of the scale that brings a row's largest magnitude to [2^14, 2^15).
  FALCHION_HOST_DEVICE static int exponent_for(uint32_t peak_bits) {
    return greater(int(peak_bits >> 23) - 127 - 14, -126);
  }
};

/// The rows of a grouped product's result that lie past its last group.
struct UngroupedRows {
  GroupOffsets groups;
  Rows out;

  /// Among every `step`th group from `first`, within [0, M]. That of all groups is the first ungrouped row.
  [[nodiscard]] FALCHION_HOST_DEVICE int largest_end(int first = 0, int step = 1) const {
    int end = 0;
    for (int group = first; group < groups.groups; group += step)
      end = greater(end, groups.ends[group * groups.stride]);
    return lesser(end, groups.tokens);
  }
};

}  // namespace falchion::detail
