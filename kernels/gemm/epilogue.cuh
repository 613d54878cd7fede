// From FP32 sums to the result: scale and bias in FP32, one rounding, and one of three ways to store.
#pragma once

#include "gemm/accumulate.cuh"
#include "gemm/schedule.cuh"
#include "ptx/cluster.cuh"

namespace falchion::detail::gemm {

/// A weight row's own values. They are asked for before the main loop and kept as raw bits, so nothing waits for them.
struct RowTerms {
  uint32_t global_scale;
  uint32_t bias;

  FALCHION_DEVICE static RowTerms load(const GemmParams& params, int row) {
    const auto bits = [row = lesser(row, params.n - 1)](const PerRow& values, uint32_t otherwise) -> uint32_t {
      if (!values.data) return otherwise;
      const uint8_t* const value = values.data + row * values.stride;
      if (values.dtype == DType::kFloat32) return *reinterpret_cast<const uint32_t*>(value);
      return *reinterpret_cast<const uint16_t*>(value);
    };
    return {bits(params.global_scale, bits_of(1.0F)), bits(params.bias, 0)};
  }
};

/// result = sum * scale + bias, for one weight row.
struct RowAffine {
  float scale;
  float bias;

  /// The decoders do not look for NaN. One NaN weight spoils every result of its row, so it enters here.
  FALCHION_DEVICE RowAffine(const GemmParams& params, RowTerms terms, RowSummary summary, float correction)
      : scale(summary.top == RowSummary::kNan ? float_of(kNanBits) : float_of(terms.global_scale) * correction),
        bias(params.bias.dtype == DType::kFloat16
                 ? ptx::widen<Float16>(terms.bias).x
                 : float_of(terms.bias << (params.bias.dtype == DType::kBFloat16 ? 16 : 0))) {}

  FALCHION_DEVICE float operator()(float sum) const { return sum * scale + bias; }
};

template <GemmConfig C>
class Epilogue {
  using Out = TypeOf<C.out>;
  static constexpr int kOctets = C.tile.tokens / 8;

 public:
  FALCHION_DEVICE Epilogue(const GemmParams& params, SharedMemory<C> shared, int warpgroup, int lane)
      : params_(params), shared_(shared), warpgroup_(warpgroup), lane_(lane) {}

  /// By one thread, with the other barriers.
  FALCHION_DEVICE static void init(const GemmParams& params, SharedMemory<C> shared) {
    if constexpr (C.store == GemmStore::kReduce) {
      const int owned = ceil_div(C.pieces() - Schedule<C>(params).rank(), params.split);
      shared.inbox_full().init(1);
      shared.inbox_full().arrive_and_expect(owned * params.split * GemmConfig::kPieceBytes);
    }
  }

  /// By every consumer, once the barriers are ready.
  FALCHION_DEVICE void begin() const {
    if constexpr (C.store == GemmStore::kReduce && !C.inbox_reuses_stages()) ptx::cluster_arrive();
  }

  FALCHION_DEVICE void store(const Work& work, const RowAffine (&rows)[2], const Accumulators<C>& sums) const {
    if constexpr (C.store == GemmStore::kDirect) {
      FALCHION_UNROLL
      for (int j = 0; j < kOctets; ++j) store_octet(work, rows, j, octet(sums, j));
    }
    if constexpr (C.store == GemmStore::kStaged) store_staged(work, rows, sums);
    if constexpr (C.store == GemmStore::kReduce) reduce_and_store(work, rows, sums);
  }

  /// By every consumer, before it exits.
  FALCHION_DEVICE void end() const {
    if (C.store == GemmStore::kStaged && lane_ == 0) ptx::wait_for_store_sources();
  }

  /// The first of this thread's two weight rows, which are neighbouring columns of the result.
  [[nodiscard]] FALCHION_DEVICE int first_row(const Work& work) const {
    return (work.first_group + warpgroup_) * kGroupRows + lane_ / 4 * 2;
  }

 private:
  /// The thread's sums among tokens 8j to 8j + 7: two tokens of its first row, then of its second.
  FALCHION_DEVICE static float4 octet(const Accumulators<C>& sums, int j) {
    return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
  }

  FALCHION_DEVICE void store_octet(const Work& work, const RowAffine (&rows)[2], int j, float4 sums) const {
    const int token = work.first_token + 8 * j + lane_ % 4 * 2;
    store_pair(token, first_row(work), rows[0](sums.x), rows[1](sums.z));
    store_pair(token + 1, first_row(work), rows[0](sums.y), rows[1](sums.w));
  }

  FALCHION_DEVICE void store_pair(int token, int column, float first, float second) const {
    if (token >= params_.m || column >= params_.n) return;
    Out* const to = reinterpret_cast<Out*>(params_.out + token * params_.out_stride) + column;
    if constexpr (kSame<Out, float>) {
      to[0] = first;
      if (column + 1 < params_.n) to[1] = second;
    } else if (const uint32_t pair = ptx::narrow<Out>(first, second); params_.paired_out) {
      *reinterpret_cast<uint32_t*>(to) = pair;
    } else {
      to[0] = Out::from_bits(uint16_t(pair));
      if (column + 1 < params_.n) to[1] = Out::from_bits(uint16_t(pair >> 16));
    }
  }

  /// Each warpgroup has a buffer of its own, so that one can go on multiplying while another stores.
  FALCHION_DEVICE void store_staged(const Work& work, const RowAffine (&rows)[2], const Accumulators<C>& sums) const {
    uint8_t* const buffer = shared_.store_buffer() + warpgroup_ * (C.store_bytes() / C.tile.warpgroups);
    if (lane_ == 0) ptx::wait_for_store_sources();
    ptx::sync_threads(1 + warpgroup_, kGroupLanes);
    FALCHION_UNROLL
    for (int c = 0; c < 2; ++c) {
      // The swizzle spreads a warp's four tokens over all the banks, and repeats every eight tokens.
      uint8_t* const mine = buffer + ptx::swizzled(lane_ % 4 * 2 + c, lane_ / 4 * 4);
      FALCHION_UNROLL
      for (int j = 0; j < kOctets; ++j) {
        *reinterpret_cast<uint32_t*>(mine + j * 1024) =
            ptx::narrow<Out>(rows[0](sums[4 * j + c]), rows[1](sums[4 * j + 2 + c]));
      }
    }
    ptx::publish_to_tma();
    ptx::sync_threads(1 + warpgroup_, kGroupLanes);
    if (lane_ == 0) ptx::store_box(params_.staged_out, work.first_token, first_row(work), ptx::shared_address(buffer));
  }

  /// The tile's pieces are dealt out to the cluster's CTAs in turn. Each CTA sends its sums for a piece to the owner,
  /// which adds them in rank order, so the result does not depend on who finishes first.
  FALCHION_DEVICE void reduce_and_store(const Work& work, const RowAffine (&rows)[2],
                                        const Accumulators<C>& sums) const {
    const int split = params_.split;
    const int rank = Schedule<C>(params_).rank();
    const int first_piece = (warpgroup_ * 4 + lane_ / 32) * kOctets;
    // A piece's `split` contributions lie side by side in the inbox.
    auto* const inbox =
        reinterpret_cast<float4*>(C.inbox_reuses_stages() ? shared_.base : shared_.store_buffer()) + lane_ % 32;

    if constexpr (C.inbox_reuses_stages()) ptx::cluster_arrive();
    ptx::cluster_wait();
    const int first_owner = int(uint32_t(first_piece) % split);
    int owner = first_owner;
    FALCHION_UNROLL
    for (int j = 0; j < kOctets; ++j) {
      const float4* const slot = inbox + (first_piece + j - owner + rank) * 32;
      ptx::send(owner, ptx::shared_address(slot), shared_.inbox_full(), octet(sums, j));
      if (++owner == split) owner = 0;
    }

    // Every warp waits, so the CTA outlives what is sent to it.
    shared_.inbox_full().wait_for_cluster(0);
    for (int j = rank - first_owner + (rank < first_owner ? split : 0); j < kOctets; j += split) {
      float4 total{};
      FALCHION_UNROLL
      for (int from = 0; from < kMaxSplit; ++from) {
        if (from >= split) continue;
        const float4 part = inbox[(first_piece + j - rank + from) * 32];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      store_octet(work, rows, j, total);
    }
  }

  const GemmParams& params_;
  SharedMemory<C> shared_;
  int warpgroup_;
  int lane_;
};

}  // namespace falchion::detail::gemm
