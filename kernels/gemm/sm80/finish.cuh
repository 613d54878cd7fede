// From accumulators to the result. They pass through shared memory, where the warps that shared K add theirs up, and
// each thread gets runs of four neighbouring results.
//
// Under stream-K the CTA that has a tile's last stage finishes it, and the others send it their sums through the
// workspace. This cannot deadlock: a CTA waits only for CTAs of lower index, which started no later, and send before
// they wait. Sums are added in a fixed order.
#pragma once

#include "gemm/epilogue/activate.cuh"
#include "gemm/sm80/multiply.cuh"
#include "gemm/sm80/scale_bias.cuh"
#include "ptx/flag.cuh"

namespace falchion::detail::gemm::sm80 {

FALCHION_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

/// Gated activations leave their two results in front. The choice is made at run time, so one kernel has them all.
template <Activation A = Activation::kRelu>
FALCHION_DEVICE float4 activated(float4 run, const AmpereParams& params) {
  if (params.activation == A) {
    if constexpr (is_gated(A)) {
      return {activate<A>(run.x, run.y, params.swiglu_limit), activate<A>(run.z, run.w, params.swiglu_limit), 0, 0};
    } else {
      return {activate<A>(run.x), activate<A>(run.y), activate<A>(run.z), activate<A>(run.w)};
    }
  }
  if constexpr (int(A) + 1 < sizeof(kActivationNames) / sizeof(char*)) {
    return activated<Activation(int(A) + 1)>(run, params);
  }
  return run;
}

template <AmpereConfig C>
class Finisher {
  using T = TypeOf<C.tokens>;
  static constexpr int kPassTokens = C.tile.pass_tokens();
  static constexpr int kPasses = C.tile.tokens / kPassTokens;
  static constexpr int kRunsAcross = C.tile.rows / 4;
  static constexpr int kTokensAtOnce = C.tile.threads() / kRunsAcross;
  static constexpr int kPitch = C.tile.sums_pitch();

 public:
  FALCHION_DEVICE Finisher(const AmpereParams& params, const Work& work, const ScaleBias<C.tile>& scale_bias,
                           float* sums)
      : params_(params), work_(work), scale_bias_(scale_bias), sums_(sums) {}

  /// Ahead of the main loop, so that the receiver does not poll memory that nothing has written.
  FALCHION_DEVICE static void prepare(const AmpereParams& params, const Work& work) {
    if (work.end < params.depth && threadIdx.x < 32) ptx::Flag{params.stream.flags + blockIdx.x}.lower();
  }

  /// By all threads. It ends with a barrier, after which shared memory is free.
  FALCHION_DEVICE void operator()(const Accumulators<C.tile>& accumulators) const {
    const int senders = sends() || work_.begin == 0 ? 0 : ceil_div(work_.begin, int(params_.stream.share));
    const int tokens = lesser(work_.end_token - work_.first_token, C.tile.tokens);
    __syncthreads();
    FALCHION_ROLLED
    for (int pass = 0; pass < kPasses && pass * kPassTokens < tokens; ++pass) {
      const int first = pass * kPassTokens;
      const int count = lesser(tokens - first, kPassTokens);
      ptx::with_constant<kPasses>(pass, [&](int known) { put_down(accumulators, known); });
      if (pass == 0) wait_for(senders);
      __syncthreads();
      if (C.tile.steps > 1 || sends() || senders > 0) add_up(first, count, senders);
      if (!sends()) store(first, count);
      __syncthreads();
    }
    if (sends() && thread_ < 32) flag(blockIdx.x).raise(params_.stream.password);
  }

 private:
  [[nodiscard]] FALCHION_DEVICE bool sends() const { return work_.end < params_.depth; }
  [[nodiscard]] FALCHION_DEVICE ptx::Flag flag(uint32_t cta) const { return {params_.stream.flags + cta}; }

  // This thread's runs are at one place among the rows, for every kTokensAtOnce-th token.
  [[nodiscard]] FALCHION_DEVICE int first_row() const { return int(thread_ % kRunsAcross) * 4; }
  [[nodiscard]] FALCHION_DEVICE int first_token() const { return int(thread_ / kRunsAcross); }

  [[nodiscard]] FALCHION_DEVICE float4& run_at(int token, int step = 0) const {
    return *reinterpret_cast<float4*>(sums_ + (step * kPassTokens + token) * kPitch + first_row());
  }
  [[nodiscard]] FALCHION_DEVICE float4* partials(uint32_t cta, int token) const {
    return reinterpret_cast<float4*>(params_.stream.partials + (cta * C.tile.tokens + token) * C.tile.rows +
                                     first_row());
  }

  FALCHION_DEVICE void put_down(const Accumulators<C.tile>& accumulators, int pass) const {
    constexpr int kOctets = C.tile.octets() / kPasses;
    const Place<C.tile> place{thread_};
    FALCHION_UNROLL
    for (int i = 0; i < C.tile.strips() * kOctets * 2; ++i) {
      const int strip = i / 2 / kOctets;
      const int octet = i / 2 % kOctets;
      const float (&four)[4] = accumulators.at[strip][pass * kOctets + octet];
      const int token = place.step * kPassTokens + place.token(octet) + i % 2;
      *reinterpret_cast<float2*>(sums_ + token * kPitch + place.row(strip)) = {four[i % 2], four[2 + i % 2]};
    }
  }

  FALCHION_DEVICE void wait_for(int senders) const {
    FALCHION_ROLLED
    for (int i = int(thread_ / 32); i < senders; i += C.tile.threads() / 32) {
      flag(blockIdx.x - 1 - i).wait_for(params_.stream.password);
      flag(blockIdx.x - 1 - i).lower();
    }
  }

  /// Leaves the totals in the first step's place, or sends them. Each trip to the L2 brings as much as registers allow.
  FALCHION_DEVICE void add_up(int first, int count, int senders) const {
    constexpr int kRuns = lesser(ceil_div(kPassTokens, kTokensAtOnce), 8);
    constexpr int kSenders = kRuns <= 4 ? 4 : 1;
    FALCHION_ROLLED
    for (int token = first_token(); token < count; token += kRuns * kTokensAtOnce) {
      const auto is_there = [&](int i) { return token + i * kTokensAtOnce < count; };
      float4 totals[kRuns] = {};
      FALCHION_UNROLL
      for (int i = 0; i < kRuns * C.tile.steps; ++i) {
        if (!is_there(i % kRuns)) continue;
        const float4 run = run_at(token + i % kRuns * kTokensAtOnce, i / kRuns);
        totals[i % kRuns] = i < kRuns ? run : totals[i % kRuns] + run;
      }
      FALCHION_ROLLED
      for (int sender = 0; sender < senders; sender += kSenders) {
        const float4* const from = partials(blockIdx.x - 1 - sender, first + token);
        float4 runs[kSenders * kRuns] = {};
        FALCHION_UNROLL
        for (int i = 0; i < kSenders * kRuns; ++i) {
          if (sender + i / kRuns >= senders || !is_there(i % kRuns)) continue;
          runs[i] = from[(i % kRuns * kTokensAtOnce - i / kRuns * C.tile.tokens) * kRunsAcross];
        }
        FALCHION_UNROLL
        for (int i = 0; i < kSenders * kRuns; ++i) totals[i % kRuns] = totals[i % kRuns] + runs[i];
      }
      FALCHION_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        if (!is_there(i)) continue;
        if (sends()) {
          partials(blockIdx.x, first + token)[i * kTokensAtOnce * kRunsAcross] = totals[i];
        } else {
          run_at(token + i * kTokensAtOnce) = totals[i];
        }
      }
    }
  }

  FALCHION_DEVICE void store(int first, int count) const {
    const ResultParams& out = params_.out;
    const int row = work_.first_row + first_row();
    if (row >= params_.weights.rows) return;
    const int halve = is_gated(params_.activation) ? 1 : 0;
    const auto scale = *reinterpret_cast<const float4*>(scale_bias_.scale + first_row());
    const auto bias = *reinterpret_cast<const float4*>(scale_bias_.bias + first_row());
    const auto results = [&](int token) {
      const float4 run = run_at(token);
      const float of_token = scale_bias_.token_scale[first + token];
      return float4{fmaf(run.x * of_token, scale.x, bias.x), fmaf(run.y * of_token, scale.y, bias.y),
                    fmaf(run.z * of_token, scale.z, bias.z), fmaf(run.w * of_token, scale.w, bias.w)};
    };
    uint8_t* to = out.data + work_.batch * out.matrix_stride + (row >> halve) * out.column_stride +
                  (work_.first_token + first + first_token()) * out.stride;

    // The usual case has no branch, so the latencies of several runs overlap.
    if (out.paired && params_.activation == Activation::kNone) {
#pragma unroll 4
      for (int token = first_token(); token < count; token += kTokensAtOnce, to += kTokensAtOnce * out.stride) {
        store_as_one(to, results(token), 4);
      }
      return;
    }
    FALCHION_ROLLED
    for (int token = first_token(); token < count; token += kTokensAtOnce, to += kTokensAtOnce * out.stride) {
      const float4 run = activated(results(token), params_);
      if (out.paired) {
        store_as_one(to, run, 4 >> halve);
      } else {
        store_singly(to, run, lesser(params_.weights.rows - row, 4) >> halve);
      }
    }
  }

  FALCHION_DEVICE static void store_as_one(uint8_t* to, float4 run, int count) {
    const uint32_t front = ptx::narrow<T>(run.x, run.y);
    if (count == 2) *reinterpret_cast<uint32_t*>(to) = front;
    if (count == 4) *reinterpret_cast<uint2*>(to) = {front, ptx::narrow<T>(run.z, run.w)};
  }

  FALCHION_DEVICE void store_singly(uint8_t* to, float4 run, int count) const {
    FALCHION_ROLLED
    for (; count > 0; --count, to += params_.out.column_stride, run = {run.y, run.z, run.w, 0}) {
      if (params_.out_dtype == DType::kFloat32) {
        *reinterpret_cast<float*>(to) = run.x;
      } else {
        *reinterpret_cast<uint16_t*>(to) = uint16_t(
            params_.out_dtype == DType::kFloat16 ? ptx::narrow<Float16>(run.x, 0) : ptx::narrow<BFloat16>(run.x, 0));
      }
    }
  }

  const AmpereParams& params_;
  const Work& work_;
  const ScaleBias<C.tile>& scale_bias_;
  float* sums_;
  // Read again, so that addresses made from it are not kept in registers through the main loop.
  uint32_t thread_ = ptx::thread_index_anew();
};

}  // namespace falchion::detail::gemm::sm80
