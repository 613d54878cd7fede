// The cost model's constants, in nanoseconds where they are times. tools/cost_model fits them to measured timings, and
// rewrites the numbers here in their order, so this file has no other floating-point literal.
#pragma once

namespace falchion::detail::cuda {

/// One warpgroup's k-block: a fixed part, and a part for each row of the right operand.
struct LoopCost {
  float alone;  ///< when nothing competes with it
  float alone_per_row;
  float feed;  ///< of the SM's time
  float multiply_per_row;
};

struct CostModel {
  LoopCost tiles16{86.88F, 1.922F, 210.1F, 2.288F};
  LoopCost tiles8{191.6F, 0.2603F, 54.73F, 1.255F};
  LoopCost tiles8_long{114.0F, 0.1104F, 10.65F, 1.316F};
  LoopCost decoding{315.0F, 0.2315F, 150.4F, 2.197F};
  LoopCost widening{274.4F, 0.2921F, 195.4F, 2.360F};
  LoopCost widening_promoted{373.5F, 1.439F, 199.1F, 3.922F};
  LoopCost rescaling{319.8F, 0.1110F, 223.7F, 3.196F};
  LoopCost to_fp8{309.8F, 2.024F, 152.4F, 1.005F};
  LoopCost to_fp8_long{231.8F, 1.940F, 165.3F, 0.4764F};
  LoopCost carrying{208.2F, 0.8662F, 68.40F, 1.727F};
  LoopCost rounding{523.7F, 0.9693F, 250.7F, 1.372F};

  float own_scale = 0.8274F;          ///< more for each right row that has its own scale
  float fill = 0.003119F;             ///< per byte from the L2 into an SM
  float fill_from_memory = 0.01820F;  ///< and per byte that one SM draws from device memory
  float copy_latency = 852.5F;        ///< which the stages in flight must cover
  float memory_latency = 8.695F;      ///< more, where the weights come from device memory
  float cached_weight = 0.0001098F;   ///< per byte out of the L2. Many SMs ask for the same tokens at once,
  float cached_token = 4.120e-05F;    ///< and are answered together
  float memory = 0.0002824F;          ///< per byte from or to an H100's memory
  float tile = 698.6F;                ///< filling the pipeline and storing a tile,
  float store = 5.634F;               ///< with this for each right row and warpgroup,
  float trade = 0.2858F;              ///< and this for each right row where lanes must trade their sums
  float next_tile = 84.63F;           ///< a warpgroup's step to a later tile, while the producer runs ahead,
  float next_store = 4.207F;          ///< with this for each right row,
  float next_store_fp8 = 5.488F;      ///< or this in FP8, where tokens have scales too,
  float search = 58.42F;              ///< and this for the narrowest tile, which looks through many groups at once
  float reduce = 5.895F;              ///< per right row and warpgroup, when K is split,
  float rank = 112.3F;                ///< and for each part
  float fixup = 5.766F;               ///< per right row and warpgroup, when stream-K writes or reads them
  float out_of_step = 1.059F;         ///< its wide or FP8 tiles lose by not loading what their neighbours do
  float multicast = 2395.F;           ///< for two CTAs that wait for each other
  float cache_power = 0.5608F;        ///< the share of the L2's time that a long product loses to the power limit,
  float heating = 5.651e+05F;         ///< and how long a product is that loses half of that
  float no_head_start = 628.4F;       ///< when the next kernel finds no room to start early
  float token_prepass = 1874.F;       ///< for a kernel before the product,
  float token_byte = 0.0002956F;      ///< and for each byte that it moves
  float weight_prepass = 3594.F;
  float weight_byte = 0.0001988F;
  /// CTAs that each spare place adds to the busiest SM, by uneven placement: for clusters of one, of an even and of an
  /// odd size, with room for two and for more.
  float crowding[3][2] = {{0.5035F, 1.159F}, {0.2678F, 1.869F}, {0.8560F, 0.7609F}};
  /// The CTAs that double up are those that found room early. That makes up for it over so many k-blocks,
  float head_start = 101.6F;
  float late_crowding = 0.6567F;  ///< after which they count this much more
};

}  // namespace falchion::detail::cuda
