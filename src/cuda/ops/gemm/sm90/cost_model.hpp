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
  LoopCost tiles16{93.37F, 1.950F, 209.2F, 2.285F};
  LoopCost tiles8{200.3F, 0.1439F, 63.58F, 1.248F};
  LoopCost tiles8_long{108.8F, 0.1228F, 11.38F, 1.322F};
  LoopCost decoding{323.2F, 0.2346F, 151.2F, 2.199F};
  LoopCost widening{278.4F, 0.3137F, 197.8F, 2.356F};
  LoopCost widening_promoted{373.5F, 1.439F, 199.1F, 3.922F};
  LoopCost rescaling{322.7F, 0.1392F, 225.5F, 3.211F};
  LoopCost to_fp8{314.3F, 1.999F, 156.3F, 0.9653F};
  LoopCost to_fp8_long{236.9F, 1.916F, 166.5F, 0.4181F};
  LoopCost carrying{216.0F, 0.8863F, 77.55F, 1.723F};
  LoopCost rounding{526.6F, 0.9853F, 251.0F, 1.348F};

  float own_scale = 0.8513F;          ///< more for each right row that has its own scale
  float fill = 0.003115F;             ///< per byte from the L2 into an SM
  float fill_from_memory = 0.01843F;  ///< and per byte that one SM draws from device memory
  float copy_latency = 861.5F;        ///< which the stages in flight must cover
  float memory_latency = 9.127F;      ///< more, where the weights come from device memory
  float cached_weight = 0.0001135F;   ///< per byte out of the L2. Many SMs ask for the same tokens at once,
  float cached_token = 3.596e-05F;    ///< and are answered together
  float memory = 0.0002824F;          ///< per byte from or to an H100's memory
  float tile = 655.0F;                ///< filling the pipeline and storing a tile,
  float store = 5.971F;               ///< with this for each right row and warpgroup,
  float trade = 0.3805F;              ///< and this for each right row where lanes must trade their sums
  float next_tile = 84.85F;           ///< a warpgroup's step to a later tile, while the producer runs ahead,
  float next_store = 4.257F;          ///< with this for each right row,
  float next_store_fp8 = 5.539F;      ///< or this in FP8, where tokens have scales too,
  float search = 57.79F;              ///< and this for the narrowest tile, which looks through many groups at once
  float unlucky = 3.123F;             ///< deviations by which the busiest SM draws fewer of the groups' narrow tiles
  float reduce = 5.753F;              ///< per right row and warpgroup, when K is split,
  float rank = 124.5F;                ///< and for each part
  float fixup = 5.802F;               ///< per right row and warpgroup, when stream-K writes or reads them
  float out_of_step = 1.057F;         ///< its wide or FP8 tiles lose by not loading what their neighbours do
  float multicast = 2235.F;           ///< for two CTAs that wait for each other
  float cache_power = 0.5229F;        ///< the share of the L2's time that a long product loses to the power limit,
  float heating = 5.175e+05F;         ///< and how long a product is that loses half of that
  float no_head_start = 576.0F;       ///< when the next kernel finds no room to start early
  float token_prepass = 1896.F;       ///< for a kernel before the product,
  float token_byte = 0.0002929F;      ///< and for each byte that it moves
  float weight_prepass = 3550.F;
  float weight_byte = 0.0002007F;
  /// CTAs that each spare place adds to the busiest SM, by uneven placement: for clusters of one, of an even and of an
  /// odd size, with room for two and for more.
  float crowding[3][2] = {{0.4794F, 1.127F}, {0.2526F, 1.796F}, {0.8344F, 0.7100F}};
  /// The CTAs that double up are those that found room early. That makes up for it over so many k-blocks,
  float head_start = 112.0F;
  float late_crowding = 0.6496F;  ///< after which they count this much more
};

}  // namespace falchion::detail::cuda
