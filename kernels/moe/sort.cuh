// What route() does, for many slots: a counting sort in three kernels, of which the last reads each token only once.
#pragma once

#include "moe/route.cuh"

namespace falchion::detail::moe {

FALCHION_DEVICE int32_t& count_at(const MoeParams& params, int expert, int segment) {
  return params.counts[int64_t{expert} * params.segments() + segment];
}

/// Of this lane's value and those of the lanes before it.
FALCHION_DEVICE int running_total(int value) {
  FALCHION_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ptx::kWholeWarp, value, distance);
    if (int(threadIdx.x % 32) >= distance) value += before;
  }
  return value;
}

/// A warp for each segment. It fills in the counts, and leaves in each slot's position how many earlier slots of the
/// segment have the same expert.
FALCHION_DEVICE void count(const MoeParams& params) {
  const int lane = int(threadIdx.x);
  const int segment = int(blockIdx.x);
  const int begin = segment * params.segment_slots();
  const int end = lesser(begin + params.segment_slots(), params.slots);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  for (int expert = lane; expert < params.experts; expert += 32) count_at(params, expert, segment) = 0;
  for (int first = begin; first < end; first += 32) {
    const int slot = first + lane;
    const int expert = slot < end ? expert_at(params, params.id_address(slot)) : params.experts;
    const uint32_t peers = __match_any_sync(ptx::kWholeWarp, expert);
    __syncwarp();
    const int earlier = expert < params.experts ? count_at(params, expert, segment) : 0;
    __syncwarp();  // every peer has read the count before the last of them raises it
    if (expert < params.experts) {
      const int rank = earlier + __popc(peers & ((1U << lane) - 1));
      params.positions[slot] = rank;
      if (peers >> lane == 1) count_at(params, expert, segment) = rank + 1;
    }
  }
  __syncwarp();

  int lower = 0;
  for (int first = 0; first < params.experts; first += 32) {
    const int expert = first + lane;
    const int total = running_total(expert < params.experts ? count_at(params, expert, segment) : 0);
    if (expert < params.experts) count_at(params, expert, segment) = lower + total;
    lower += __shfl_sync(ptx::kWholeWarp, total, 31);
  }
}

/// A CTA for each expert, and a thread for each segment. It finds where the segment's slots of that expert start.
FALCHION_DEVICE void place(const MoeParams& params) {
  __shared__ int of_warp[MoeParams::kThreads / 32];
  const int expert = int(blockIdx.x);
  const int segment = int(threadIdx.x);
  const bool exists = segment < params.segments();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int lower = exists && expert > 0 ? count_at(params, expert - 1, segment) : 0;
  const int own = exists ? count_at(params, expert, segment) - lower : 0;
  const int through_own = running_total(own);
  if (segment % 32 == 31) of_warp[segment / 32] = through_own;
  const Tally all = across_cta({.position = lower, .end = lower + own});  // its barrier also publishes of_warp

  int start = all.position + through_own - own;
  for (int warp = 0; warp < segment / 32; ++warp) start += of_warp[warp];
  if (exists) params.starts[int64_t{expert} * params.segments() + segment] = start;
  if (segment == 0) params.ends[expert] = all.end;
}

/// A CTA for each token. Rows move in units of `UnitBytes`: 16 if they are aligned, and otherwise an element.
template <int UnitBytes>
FALCHION_DEVICE void gather(const MoeParams& params) {
  using Unit = Chunk<uint8_t, UnitBytes>;
  __shared__ int positions[MoeParams::kThreads];
  const int thread = int(threadIdx.x);
  const int units = int(params.x.width * bytes_of(params.x.dtype) / UnitBytes);
  const int64_t unit_stride = UnitBytes == 16 ? 16 : params.x.column_stride;
  const uint8_t* const token = params.x.row(blockIdx.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  for (int first = 0; first < params.top_k; first += MoeParams::kThreads) {
    const int choices = lesser(params.top_k - first, MoeParams::kThreads);
    if (thread < choices) {
      const int slot = int(blockIdx.x) * params.top_k + first + thread;
      const int expert = expert_at(params, params.id_address(slot));
      int position = MoeParams::kSkipped;
      if (expert < params.experts) {
        const int segment = slot / params.segment_slots();
        position = params.starts[int64_t{expert} * params.segments() + segment] + params.positions[slot];
        pass_weight_on(params, slot, position);
      }
      params.positions[slot] = positions[thread] = position;
    }
    __syncthreads();
    for (int unit = thread; unit < units; unit += MoeParams::kThreads) {
      const Unit held = *reinterpret_cast<const Unit*>(token + unit * unit_stride);
      for (int choice = 0; choice < choices; ++choice) {
        if (positions[choice] == MoeParams::kSkipped) continue;
        reinterpret_cast<Unit*>(params.gathered.data + positions[choice] * params.gathered.level[0].stride)[unit] =
            held;
      }
    }
    __syncthreads();
  }
}

}  // namespace falchion::detail::moe
