// From finished accumulators to the result: the activation, one rounding, and one of three ways to store.
#pragma once

#include "chunk.cuh"
#include "gemm/epilogue/activate.cuh"
#include "gemm/sm90/split_k.cuh"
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
  /// A thread that stores cells works out here where they go.
  FALCHION_DEVICE Store(const GemmParams& params, SharedMemory<C> shared, ConsumerThread<C> thread, const Work<C>& work)
      : params_(params), shared_(shared), thread_(thread), work_(work), reduction_(params, shared, thread) {
    if constexpr (C.store != GemmStore::kStaged) {
      const Position first = Cells<C>::corner(work, thread) + Cells<C>::within(thread, 0);
      first_cell_ = ptx::kept(address(first));
      room_ = {ptx::kept(work.end_token - first.token), ptx::kept(columns_of<C>(params) - first.column)};
    }
  }

  FALCHION_DEVICE void operator()(const Accumulators<C>& accumulators) const {
    if constexpr (C.store == GemmStore::kDirect) {
      FALCHION_UNROLL
      for (int j = 0; j < kOctets; ++j) store_octet(j, Cells<C>::octet(accumulators, j));
    }
    if constexpr (C.store == GemmStore::kStaged) store_staged(accumulators);
    if constexpr (C.store == GemmStore::kReduce) {
      reduction_(accumulators, [&](int j, float4 total) { store_octet(j, total); });
    }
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

  [[nodiscard]] FALCHION_DEVICE int64_t bytes_in(Position step) const {
    return step.token * params_.out.stride + (step.column >> int{kGated}) * params_.out.column_stride;
  }

  [[nodiscard]] FALCHION_DEVICE uint8_t* address(Position at) const {
    return params_.out.data + work_.tokens.matrix * params_.out.matrix_stride + bytes_in(at);
  }

  FALCHION_DEVICE void store_octet(int j, float4 octet) const {
    const auto cells = Cells<C>::of(octet);
    const Pair pairs[] = {results(cells.cell[0]), results(cells.cell[1])};
    uint8_t* const first = first_cell_ + bytes_in(Cells<C>::along(8 * j));
    const auto for_each_cell = [&](auto store) {
      FALCHION_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Position step = Cells<C>::along(8 * j) + Cells<C>::to_cell(i);
        uint8_t* const to = first + bytes_in(Cells<C>::to_cell(i));
        __builtin_assume(__isGlobal(to));
        if (step.token < room_.token && step.column < room_.column) store(to, pairs[i], step.column);
      }
    };
    if (!kGated && params_.out.paired) {
      return for_each_cell([](uint8_t* to, Pair pair, int /*column*/) { *reinterpret_cast<Pair*>(to) = pair; });
    }
    for_each_cell([&](uint8_t* to, Pair pair, int column) {
      *reinterpret_cast<One*>(to) = One(pair.word[0]);
      if (kGated || column + 1 == room_.column) return;
      *reinterpret_cast<One*>(to + params_.out.column_stride) =
          One(sizeof(Out) == 4 ? pair.word[Pair::kWords - 1] : pair.word[0] >> 16);
    });
  }

  /// Each warpgroup has a buffer of its own, so that one can go on multiplying while another stores.
  FALCHION_DEVICE void store_staged(const Accumulators<C>& accumulators) const {
    constexpr int kChunks = C.tile.width / C.chunk_width();
    constexpr int kRound = C.buffered_chunks();
    uint8_t* const buffer = shared_.store_buffer() + thread_.warpgroup * kRound * C.chunk_bytes();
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
      send(first, lesser(first + kRound, kChunks), buffer);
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
  FALCHION_DEVICE void send(int first, int end, const uint8_t* buffer) const {
    const auto corner = [&](int chunk) {
      return Cells<C>::corner(work_, thread_) + Cells<C>::along(chunk * C.chunk_width());
    };
    const auto contents = [&](int chunk) { return buffer + (chunk - first) * C.chunk_bytes(); };
    const int whole = C.grouped ? (work_.end_token - work_.tokens.row) / C.chunk_width() : end;
    if (thread_.lane == 0) {
      FALCHION_ROLLED
      for (int chunk = first; chunk < lesser(whole, end); ++chunk) {
        const ptx::Corner box{corner(chunk).column >> int{kGated}, corner(chunk).token, work_.tokens.matrix};
        ptx::store_box(params_.out_map, box, ptx::shared_address(contents(chunk)));
      }
    }
    if (whole >= first && whole < end) copy_last_rows(corner(whole), contents(whole));
  }

  FALCHION_DEVICE void copy_last_rows(Position corner, const uint8_t* chunk) const {
    const int tokens = work_.end_token - corner.token;
    constexpr int kPieces = C.chunk_row_bytes() / sizeof(Words4);
    const int piece = thread_.lane % kPieces;
    const int column = corner.column + piece * (GemmConfig::kChunkColumns / kPieces);
    if (column >= columns_of<C>(params_)) return;
    for (int token = thread_.lane / kPieces; token < tokens; token += kGroupLanes / kPieces) {
      *reinterpret_cast<Words4*>(address({corner.token + token, column})) =
          *reinterpret_cast<const Words4*>(chunk + ptx::swizzled<C.chunk_row_bytes()>(token, piece * sizeof(Words4)));
    }
  }

  struct NoReduction {
    FALCHION_DEVICE explicit NoReduction(const auto&... /*unused*/) {}
  };

  const GemmParams& params_;
  SharedMemory<C> shared_;
  ConsumerThread<C> thread_;
  const Work<C>& work_;
  Either<C.store == GemmStore::kReduce, SplitKReduction<C>, NoReduction> reduction_;
  uint8_t* first_cell_;
  Position room_;  // from that cell to the end of the result
};

}  // namespace falchion::detail::gemm
