// Sorts a few slots of a mixture of experts by expert, and copies each slot's token to its position, in one kernel.
//
// A slot's position is the number of slots that sort before it, and an expert's end is the number that go to it or to
// a lower one. Both are sums of integers, so CTA i finds slot i's and expert i's with no word from any other CTA.
#pragma once

#include "chunk.cuh"
#include "common/params/moe.hpp"
#include "ptx/barrier.cuh"

namespace falchion::detail::moe {

/// An id that names no expert gives the number of experts, which sorts last.
FALCHION_DEVICE int expert_at(const MoeParams& params, const uint8_t* id) {
  const auto* const words = reinterpret_cast<const uint32_t*>(id);
  const uint32_t low = words[0];
  const uint32_t high = params.ids.dtype == DType::kInt64 ? words[1] : 0;
  return high == 0 && low < uint32_t(params.experts) ? int(low) : params.experts;
}

/// Under MoeParams::weights_on_input, for the first product to apply.
FALCHION_DEVICE void pass_weight_on(const MoeParams& params, int slot, int position) {
  if (!params.weights_on_input) return;
  const uint8_t* const row = params.weights.row(slot / params.top_k);
  params.input_weights[position] =
      load_float(row + slot % params.top_k * params.weights.column_stride, params.weights.dtype);
}

/// This CTA's two sums, or one thread's share of them.
struct Tally {
  int position;
  int end;
};

FALCHION_DEVICE Tally across_cta(Tally share) {
  constexpr int kWarps = MoeParams::kThreads / 32;
  __shared__ Tally of_warp[kWarps];
  share = {__reduce_add_sync(ptx::kWholeWarp, share.position), __reduce_add_sync(ptx::kWholeWarp, share.end)};
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = share;
  __syncthreads();
  Tally total{};
  FALCHION_UNROLL
  for (const Tally& each : of_warp) total = {total.position + each.position, total.end + each.end};
  return total;
}

/// Each thread looks at some of the slots. The addresses are ready before the previous kernel ends, so that
/// all the loads then take one trip to memory.
class Comparer {
  static constexpr int kEach = MoeParams::kMostCompared / MoeParams::kThreads;

 public:
  FALCHION_DEVICE explicit Comparer(const MoeParams& params) {
    FALCHION_UNROLL
    for (int i = 0; i < kEach; ++i) ids_[i] = params.id_address(lesser(slot(i), params.slots - 1));
  }

  [[nodiscard]] FALCHION_DEVICE Tally share(const MoeParams& params, int index, int expert) const {
    Tally tally{};
    FALCHION_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int other = expert_at(params, ids_[i]);
      const int exists = slot(i) < params.slots ? 1 : 0;
      tally.position += other < expert + (slot(i) < index ? 1 : 0) ? exists : 0;
      tally.end += other <= index ? exists : 0;
    }
    return tally;
  }

 private:
  FALCHION_DEVICE static int slot(int i) { return i * MoeParams::kThreads + int(threadIdx.x); }

  const uint8_t* ids_[kEach];
};

/// Rows move in units of `UnitBytes`: 16 if they are aligned, and otherwise an element.
template <int UnitBytes>
FALCHION_DEVICE void route(const MoeParams& params) {
  using Unit = Chunk<uint8_t, UnitBytes>;
  constexpr int kHeld = 2;
  const int index = int(blockIdx.x);
  const int slot = lesser(index, params.slots - 1);
  const int units = index < params.slots ? int(params.x.width * bytes_of(params.x.dtype) / UnitBytes) : 0;
  const int64_t unit_stride = UnitBytes == 16 ? 16 : params.x.column_stride;
  const uint8_t* const token = params.x.row(slot / params.top_k);
  const uint8_t* const id = params.id_address(slot);
  const Comparer counter(params);
  const auto load = [&](int unit) { return *reinterpret_cast<const Unit*>(token + unit * unit_stride); };
  const auto held_unit = [](int i) { return i * MoeParams::kThreads + int(threadIdx.x); };
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  // The row is on its way before its position is known.
  Unit held[kHeld] = {};
  FALCHION_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (held_unit(i) < units) held[i] = load(held_unit(i));
  }
  const int named = expert_at(params, id);
  const int expert = index < params.slots ? named : params.experts;
  const Tally tally = across_cta(counter.share(params, index, expert));
  if (threadIdx.x == 0) {
    if (index < params.experts) params.ends[index] = tally.end;
    if (index < params.slots) params.positions[index] = expert < params.experts ? tally.position : MoeParams::kSkipped;
  }
  if (expert == params.experts) return;
  if (threadIdx.x == 0) pass_weight_on(params, slot, tally.position);

  auto* const row = reinterpret_cast<Unit*>(params.gathered.data + tally.position * params.gathered.level[0].stride);
  FALCHION_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (held_unit(i) < units) row[held_unit(i)] = held[i];
  }
  for (int unit = held_unit(kHeld); unit < units; unit += MoeParams::kThreads) row[unit] = load(unit);
}

}  // namespace falchion::detail::moe
