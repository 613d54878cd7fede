// The times are fitted on Hopper. Other GPUs' tensor cores are taken from their data sheets.
#include "cuda/ops/gemm/sm80/cost.hpp"

#include <cmath>

namespace falchion::detail::cuda {
namespace {

// In microseconds.
constexpr double kLaunch = 2.2;
constexpr double kStartAndFinish = 1.9;  // of each tile, or part of one
constexpr double kTripToMemory = 0.83;
constexpr double kFixup = 1.3;
constexpr double kSendKiB = 0.034;
constexpr double kReceiveKiB = 0.012;

/// Microseconds for each, on one of an SM's four schedulers.
double mma_time(const Machine& machine) {
  const int sm = machine.queue() ? machine.queue()->gpu().real_sm : machine.sm();
  return sm == 80 ? 0.0057 : sm >= 90 && sm < 110 ? 0.00365 : 0.009;
}

/// In a microsecond, when all SMs read device memory. With no GPU to ask, it is an H100's.
double bytes_for_an_sm(const Machine& machine) {
  constexpr double kShareOfPeak = 0.906;
  const Gpu* const gpu = machine.queue() ? &machine.queue()->gpu() : nullptr;
  return gpu && gpu->bytes_per_second > 0 ? kShareOfPeak * gpu->bytes_per_second / 1e6 / gpu->multiprocessors : 23e3;
}

/// What else a warp does in a step: copying, reading and decoding.
double beside_the_products(const AmpereConfig& config) {
  return config.block_scales() ? 0.28 : !config.packed() && bytes_of(config.weights.element) == 1 ? 0.18 : 0.105;
}

}  // namespace

float predict_microseconds(const AmpereShape& shape, const AmpereSchedule& schedule, const Machine& machine) {
  const AmpereConfig& config = schedule.config;
  const AmpereTile& tile = config.tile;
  const auto sms = double(machine.multiprocessors());
  const auto m = double(shape.m);
  const auto depth = double(schedule.depth);
  const auto share = double(schedule.share);

  // The host never sees the offsets, so it expects tokens that choose their groups at random.
  const auto groups = double(shape.groups);
  const double matrices = groups > 0 ? lesser(1.1 * groups * (1 - std::exp(-m / groups)), lesser(groups, m)) : 1;
  const double tiles = groups > 0 ? greater(matrices, m / tile.tokens + matrices / 2) * double(schedule.row_tiles)
                                  : double(schedule.tiles);

  // The busiest CTA's parts of tiles and their stages, and the busiest SM's stages.
  double parts = std::ceil(tiles / (sms * schedule.resident));
  double stages = parts * depth;
  double stages_of_sm = std::ceil(tiles / sms) * depth;
  double senders = 0;
  if (schedule.split > 1) {
    parts = 1;
    stages = share;
    stages_of_sm = std::ceil(tiles * double(schedule.split) / sms) * share;
    senders = double(schedule.split - 1);
  } else if (share > 0) {
    const double waves = double(schedule.whole_tiles) / double(schedule.ctas);
    parts = waves + std::ceil(share / depth) + 1;
    stages = waves * depth + share;
    stages_of_sm = stages * schedule.resident;
    senders = std::ceil(depth / share);
  }

  const int mmas = kStepSlices * tile.strips() * tile.octets();
  const double computing =
      stages_of_sm * tile.threads() / 128 * (mmas * mma_time(machine) + beside_the_products(config));
  const double waiting = stages * kTripToMemory / (config.stages - 1);
  const double bytes = matrices * double(shape.n) * depth * config.weight_bytes() / tile.rows;
  // The three overlap, though not perfectly.
  const double main_loop = std::pow(
      std::pow(computing, 4) + std::pow(waiting, 4) + std::pow(bytes / sms / bytes_for_an_sm(machine), 4), 0.25);
  const double sums_kib = lesser(m / matrices, tile.tokens) * tile.rows * sizeof(float) / 1024;
  const double fixup = senders > 0 ? kFixup + sums_kib * (kSendKiB + senders * kReceiveKiB) : 0;
  return float(kLaunch + parts * kStartAndFinish + main_loop + fixup);
}

}  // namespace falchion::detail::cuda
