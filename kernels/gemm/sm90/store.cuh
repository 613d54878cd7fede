// From finished accumulators to the result: the activation, one rounding, and one of three ways to store.
#pragma once

#include "chunk.cuh"
#include "gemm/epilogue/activate.cuh"
#include "gemm/sm90/cells.cuh"
#include "ptx/tma.cuh"

namespace falchion::detail::gemm {

template <GemmConfig C>
class Store {
  /// Integers pass as the bits of floats.
  using Out = Either<bytes_of(C.out) == 4, float, TypeOf<C.out>>;
  using Pair = Chunk<Out, 2>;
  using One = Unsigned<sizeof(Out)>;
  static constexpr bool kGated = is_gated(C.activation);
  static constexpr int kOctets = Cells<C>::kOctets;
  using ChunkResults = uint32_t[C.chunk_width() / 4];

 public:
  FALCHION_DEVICE Store(const GemmParams& params, SharedMemory<C> shared, ConsumerThread<C> thread)
      : params_(params), shared_(shared), thread_(thread) {}

  /// By one thread, with the other barriers.
  FALCHION_DEVICE static void init(const GemmParams& params, SharedMemory<C> shared) {
    if constexpr (C.store == GemmStore::kReduce) {
      const int owned = ceil_div(C.pieces() - Schedule<C>(params).rank(), params.split);
      shared.inbox_full().init(1);
      shared.inbox_full().arrive_and_expect(owned * params.split * GemmConfig::kPieceBytes);
    }
  }

  /// By every consumer, before a tile. A cluster that has none must not arrive: it would exit with the barrier open.
  FALCHION_DEVICE static void begin() {
    if constexpr (C.store == GemmStore::kReduce && !C.inbox_reuses_stages()) ptx::cluster_arrive();
  }

  FALCHION_DEVICE void operator()(const Work<C>& work, const Accumulators<C>& accumulators) const {
    if constexpr (C.store == GemmStore::kDirect) {
      FALCHION_UNROLL
      for (int j = 0; j < kOctets; ++j) store_octet(work, j, Cells<C>::octet(accumulators, j));
    }
    if constexpr (C.store == GemmStore::kStaged) store_staged(work, accumulators);
    if constexpr (C.store == GemmStore::kReduce) reduce_and_store(work, accumulators);
  }

  /// By every consumer, before it exits.
  FALCHION_DEVICE static void end() {
    if (C.store == GemmStore::kStaged && threadIdx.x % kGroupLanes == 0) ptx::wait_for_store_sources();
  }

 private:
  /// A gated cell has one result, which comes first.
  [[nodiscard]] FALCHION_DEVICE Pair results(float2 cell) const {
    return Pair::from([&](int i) {
      if constexpr (kGated) {
        return i == 0 ? activate<C.activation>(cell.x, cell.y, params_.swiglu_limit) : 0;
      } else {
        return activate<C.activation>(i == 0 ? cell.x : cell.y);
      }
    });
  }

  [[nodiscard]] FALCHION_DEVICE uint8_t* address(const Work<C>& work, Position at) const {
    const ResultParams& out = params_.out;
    return out.data + work.tokens.matrix * out.matrix_stride + at.token * out.stride +
           (at.column >> int{kGated}) * out.column_stride;
  }

  FALCHION_DEVICE void store_octet(const Work<C>& work, int j, float4 octet) const {
    const auto cells = Cells<C>::of(octet);
    FALCHION_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Position at = Cells<C>::corner(work, thread_) + Cells<C>::along(8 * j) + Cells<C>::within(thread_, i);
      if (at.token >= work.end_token || at.column >= columns_of<C>(params_)) continue;
      uint8_t* const to = address(work, at);
      const Pair pair = results(cells.cell[i]);
      if (!kGated && params_.out.paired) {
        *reinterpret_cast<Pair*>(to) = pair;
        continue;
      }
      *reinterpret_cast<One*>(to) = One(pair.word[0]);
      if (!kGated && at.column + 1 < columns_of<C>(params_)) {
        *reinterpret_cast<One*>(to + params_.out.column_stride) =
            One(sizeof(Out) == 4 ? pair.word[Pair::kWords - 1] : pair.word[0] >> 16);
      }
    }
  }

  /// Each warpgroup has a buffer of its own, so that one can go on multiplying while another stores.
  FALCHION_DEVICE void store_staged(const Work<C>& work, const Accumulators<C>& accumulators) const {
    constexpr int kChunks = C.tile.width / C.chunk_width();
    constexpr int kRound = C.buffered_chunks();
    uint8_t* const buffer = shared_.store_buffer() + thread_.warpgroup * kRound * C.chunk_bytes();
    const auto corner = [&](int chunk) {
      return Cells<C>::corner(work, thread_) + Cells<C>::along(chunk * C.chunk_width());
    };
    FALCHION_UNROLL
    for (int first = 0; first < kChunks; first += kRound) {
      // The results are worked out while TMA still reads the buffer.
      ChunkResults chunks[kRound];
      FALCHION_UNROLL
      for (int chunk = first; chunk < lesser(first + kRound, kChunks); ++chunk) {
        results_of(accumulators, chunk, chunks[chunk - first]);
      }
      if (thread_.lane == 0) ptx::wait_for_store_sources();
      thread_.sync();
      FALCHION_UNROLL
      for (int chunk = first; chunk < lesser(first + kRound, kChunks); ++chunk) {
        fill(buffer + (chunk - first) * C.chunk_bytes(), chunks[chunk - first]);
      }
      ptx::publish_to_tma();
      thread_.sync();
      FALCHION_ROLLED
      for (int chunk = first; chunk < lesser(first + kRound, kChunks); ++chunk) {
        send(work, corner(chunk), buffer + (chunk - first) * C.chunk_bytes());
      }
    }
  }

  FALCHION_DEVICE void results_of(const Accumulators<C>& accumulators, int chunk, ChunkResults& words) const {
    FALCHION_UNROLL
    for (int j = 0; j < C.chunk_width() / 8; ++j) {
      const auto cells = Cells<C>::of(Cells<C>::octet(accumulators, chunk * C.chunk_width() / 8 + j));
      FALCHION_UNROLL
      for (int i = 0; i < 2; ++i) words[2 * j + i] = results(cells.cell[i]).word[0];
    }
    ptx::pin(words);
  }

  FALCHION_DEVICE void fill(uint8_t* buffer, const ChunkResults& words) const {
    constexpr int kRowBytes = C.chunk_row_bytes();
    constexpr int kColumnBytes = kRowBytes / GemmConfig::kChunkColumns;
    FALCHION_UNROLL
    for (int i = 0; i < C.chunk_width() / 4; ++i) {
      // The swizzle spreads a warp's cells over all the banks, and repeats every eight tokens.
      const Position at = Cells<C>::within(thread_, i % 2);
      const Position step = Cells<C>::along(i / 2 * 8);
      const int mine = ptx::swizzled<kRowBytes>(at.token, at.column * kColumnBytes);
      uint8_t* const to = buffer + (mine ^ step.column * kColumnBytes) + step.token * kRowBytes;
      *reinterpret_cast<Unsigned<2 * kColumnBytes>*>(to) = words[i];
    }
  }

  /// TMA stops at the end of the result, but not at the end of a group: there the threads copy.
  FALCHION_DEVICE void send(const Work<C>& work, Position corner, const uint8_t* chunk) const {
    const int tokens = work.end_token - corner.token;
    if (!C.grouped || tokens >= C.chunk_width()) {
      const ptx::Corner box{corner.column >> int{kGated}, corner.token, work.tokens.matrix};
      if (thread_.lane == 0) ptx::store_box(params_.out_map, box, ptx::shared_address(chunk));
      return;
    }
    constexpr int kPieces = C.chunk_row_bytes() / sizeof(Words4);
    const int piece = thread_.lane % kPieces;
    const int column = corner.column + piece * (GemmConfig::kChunkColumns / kPieces);
    if (column >= columns_of<C>(params_)) return;
    for (int token = thread_.lane / kPieces; token < tokens; token += kGroupLanes / kPieces) {
      *reinterpret_cast<Words4*>(address(work, {corner.token + token, column})) =
          *reinterpret_cast<const Words4*>(chunk + ptx::swizzled<C.chunk_row_bytes()>(token, piece * sizeof(Words4)));
    }
  }

  /// Split-K. The cluster's CTAs own the tile's pieces in turn. Each CTA sends its sums for a piece to the owner,
  /// which adds them in rank order, so the result does not depend on who finishes first.
  FALCHION_DEVICE void reduce_and_store(const Work<C>& work, const Accumulators<C>& accumulators) const {
    const int split = params_.split;
    const int rank = Schedule<C>(params_).rank();
    const int first_piece = (thread_.warpgroup * 4 + thread_.lane / 32) * kOctets;
    // A piece's `split` contributions lie side by side in the inbox.
    auto* const inbox =
        reinterpret_cast<float4*>(C.inbox_reuses_stages() ? shared_.base : shared_.store_buffer()) + thread_.lane % 32;

    if constexpr (C.inbox_reuses_stages()) ptx::cluster_arrive();
    ptx::cluster_wait();
    const int first_owner = int(uint32_t(first_piece) % split);
    int owner = first_owner;
    FALCHION_UNROLL
    for (int j = 0; j < kOctets; ++j) {
      const float4* const slot = inbox + (first_piece + j - owner + rank) * 32;
      ptx::send(owner, ptx::shared_address(slot), shared_.inbox_full(), Cells<C>::octet(accumulators, j));
      if (++owner == split) owner = 0;
    }

    const auto add = [](float a, float b) {
      return is_integer(C.right.element) ? float_of(bits_of(a) + bits_of(b)) : a + b;
    };
    // Every warp waits, so the CTA outlives what is sent to it.
    shared_.inbox_full().wait_for_cluster(0);
    for (int j = rank - first_owner + (rank < first_owner ? split : 0); j < kOctets; j += split) {
      float4 total{};
      FALCHION_UNROLL
      for (int from = 0; from < kMaxSplit; ++from) {
        if (from >= split) continue;
        const float4 part = inbox[(first_piece + j - rank + from) * 32];
        total = {add(total.x, part.x), add(total.y, part.y), add(total.z, part.z), add(total.w, part.w)};
      }
      store_octet(work, j, total);
    }
  }

  const GemmParams& params_;
  SharedMemory<C> shared_;
  ConsumerThread<C> thread_;
};

}  // namespace falchion::detail::gemm
