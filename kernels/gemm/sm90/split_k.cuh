// The split-K reduction. A cluster's CTAs each have a part of one tile's k-blocks, and own the tile's pieces in turn.
// Each CTA sends its sums for a piece to the owner's inbox. The owner adds them in rank order, so the result does not
// depend on who finishes first.
#pragma once

#include "gemm/sm90/cells.cuh"

namespace falchion::detail::gemm {

/// A piece is one octet of one warp. Its contributions lie side by side in the inbox.
template <GemmConfig C>
class SplitKReduction {
  static constexpr int kOctets = Cells<C>::kOctets;

 public:
  /// By one thread, with the other barriers.
  FALCHION_DEVICE static void init(const GemmParams& params, SharedMemory<C> shared) {
    const uint32_t owned = (C.pieces() - Schedule<C>(params).rank() + params.split.value - 1) / params.split;
    shared.inbox_full().init(1);
    shared.inbox_full().arrive_and_expect(int(owned * (params.split.value - 1)) * GemmConfig::kPieceBytes);
  }

  // A cluster barrier tells the senders that every inbox is ready: once its own barrier is set up or, if it takes over
  // the stages, once those have been read. Every thread takes part. The hardware would excuse those that exit, but
  // consumers whose barrier waits for the producer's exit hang under compute-sanitizer.

  /// By every thread, after init().
  FALCHION_DEVICE static void announce() {
    if constexpr (!C.inbox_reuses_stages()) ptx::cluster_arrive();
  }

  /// By every consumer, while the first stage loads.
  FALCHION_DEVICE static void begin() {
    if constexpr (!C.inbox_reuses_stages()) ptx::cluster_wait();
  }

  /// By every other thread, when its work is done.
  FALCHION_DEVICE static void stand_by() {
    if constexpr (C.inbox_reuses_stages()) ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  FALCHION_DEVICE SplitKReduction(const GemmParams& params, SharedMemory<C> shared, ConsumerThread<C> thread)
      : split_(int(params.split.value)), full_{ptx::kept(shared.inbox_full().address)} {
    const uint32_t first_piece = (thread.warpgroup * 4 + thread.lane / 32) * kOctets;
    const uint8_t* const inbox = C.inbox_reuses_stages() ? shared.base : shared.store_buffer();
    rank_ = ptx::kept(Schedule<C>(params).rank());
    first_owner_ = ptx::kept(int(first_piece % params.split));
    first_slot_ =
        ptx::kept(ptx::shared_address(inbox) + (first_piece * 32 + thread.lane % 32) * uint32_t{sizeof(float4)});
  }

  /// Calls visit(j, total) for each of the warp's octets that this CTA owns.
  template <class Visit>
  FALCHION_DEVICE void operator()(const Accumulators<C>& accumulators, Visit visit) const {
    if constexpr (C.inbox_reuses_stages()) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
    int owner = first_owner_;
    FALCHION_UNROLL
    for (int j = 0; j < kOctets; ++j) {
      const uint32_t to = slot(j, owner, rank_);
      if (owner == rank_) {
        *ptx::shared_pointer<float4>(to) = Cells<C>::octet(accumulators, j);  // for this same thread to read
      } else {
        ptx::send(owner, to, full_, Cells<C>::octet(accumulators, j));
      }
      if (++owner == split_) owner = 0;
    }

    // Every warp waits, so the CTA outlives what is sent to it.
    full_.wait_for_cluster(0);
    for (int j = rank_ - first_owner_ + (rank_ < first_owner_ ? split_ : 0); j < kOctets; j += split_) {
      visit(j, total(ptx::shared_pointer<float4>(slot(j, rank_, 0))));
    }
  }

 private:
  [[nodiscard]] FALCHION_DEVICE uint32_t slot(int j, int owner, int sender) const {
    return first_slot_ + (j - owner + sender) * GemmConfig::kPieceBytes;
  }

  /// Parts are read two at a time, which hides half of the waits and skips those that do not exist.
  [[nodiscard]] FALCHION_DEVICE float4 total(const float4* parts) const {
    float4 sum = add(parts[0], parts[32]);
    FALCHION_ROLLED
    for (int sender = 2; sender < split_; sender += 2) {
      sum = add(sum, parts[32 * sender]);
      if (sender + 1 < split_) sum = add(sum, parts[32 * sender + 32]);
    }
    return sum;
  }

  FALCHION_DEVICE static float4 add(float4 a, float4 b) {
    const auto sum = [](float x, float y) {
      return is_integer(C.right.element) ? float_of(bits_of(x) + bits_of(y)) : x + y;
    };
    return {sum(a.x, b.x), sum(a.y, b.y), sum(a.z, b.z), sum(a.w, b.w)};
  }

  int split_;
  ptx::Barrier full_;
  int rank_;
  int first_owner_;
  uint32_t first_slot_;
};

}  // namespace falchion::detail::gemm
