// The Hopper GEMM with an epilogue's program in place of its store.
#pragma once

#include "gemm/epilogue/patch.cuh"
#include "gemm/sm90/gemm.cuh"

namespace falchion::detail::gemm {

/// Accumulators pass through shared memory, 64 by 64 at a time, and each warp takes a quarter of those as its patch.
template <GemmConfig C, Instruction... Program>
class ProgramStore {
  static constexpr int kSide = GemmConfig::kChunkColumns;

 public:
  FALCHION_DEVICE ProgramStore(const ProgramParams& params, SharedMemory<C> shared, ConsumerThread<C> thread,
                               const Work<C>& work)
      : params_(params),
        chunk_(reinterpret_cast<float*>(shared.store_buffer() + thread.warpgroup * C.chunk_bytes())),
        thread_(thread),
        work_(work) {}

  FALCHION_DEVICE void operator()(Accumulators<C>& accumulators) const {
    const MatrixCoord extent(work_.end_token, columns_of<C>(params_.gemm));
    // The program may be long, so there is one copy of it for all the chunks.
    FALCHION_ROLLED
    for (int first = 0; first < C.tile.width; first += kSide) {
      thread_.sync();
      // Without this the compiler computes every chunk's cells and addresses ahead of the loop, and spills.
      ptx::pin(accumulators);
      const ConsumerThread<C> thread = thread_.anew();
      FALCHION_UNROLL
      for (int j = 0; j < Cells<C>::kOctets; ++j) {
        if (8 * j / kSide * kSide != first) continue;
        const auto cells = Cells<C>::of(Cells<C>::octet(accumulators, j));
        FALCHION_UNROLL
        for (int i = 0; i < 2; ++i) {
          *reinterpret_cast<float2*>(at(Cells<C>::along(8 * j % kSide) + Cells<C>::within(thread, i))) = cells.cell[i];
        }
      }
      thread_.sync();
      const Position patch{thread.lane / 64 * GemmConfig::kPatchRows, thread.lane & 32};
      const Position corner = Cells<C>::corner(work_, thread) + Cells<C>::along(first) + patch;
      if (corner.token >= extent.row() || corner.column >= extent.column()) continue;
      Patch<GemmConfig::kPatchRows, Program...>(params_.epilogue, work_.tokens.matrix, {corner.token, corner.column},
                                                extent)
          .run([&](int row) { return bits_of(*at(patch + Position{row, thread.lane % 32})); });
    }
  }

 private:
  /// The exclusive-or puts a warp's tokens in different banks.
  [[nodiscard]] FALCHION_DEVICE float* at(Position position) const {
    return chunk_ + position.token * kSide + (position.column ^ (position.token & 7) * 8);
  }

  const ProgramParams& params_;
  float* chunk_;
  ConsumerThread<C> thread_;
  const Work<C>& work_;
};

template <GemmConfig C, Instruction... Program>
FALCHION_DEVICE void hopper_with_program(const ProgramParams& params) {
  run_roles<C, ProgramStore<C, Program...>>(params.gemm, params);
}

}  // namespace falchion::detail::gemm
