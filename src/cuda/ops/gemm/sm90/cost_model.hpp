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
  LoopCost tiles16{95.48F, 1.915F, 186.1F, 2.300F};
  LoopCost tiles8{176.3F, 0.6873F, 47.23F, 1.240F};
  LoopCost tiles8_long{115.1F, 0.1028F, 9.692F, 1.306F};
  LoopCost decoding{313.1F, 0.2623F, 148.2F, 2.198F};
  LoopCost widening{271.3F, 0.3103F, 188.0F, 2.329F};
  LoopCost widening_promoted{373.5F, 1.439F, 199.1F, 3.922F};
  LoopCost rescaling{313.2F, 0.09297F, 215.9F, 3.328F};
  LoopCost to_fp8{306.0F, 1.972F, 149.3F, 1.039F};
  LoopCost to_fp8_long{205.2F, 1.711F, 158.0F, 0.7087F};
  LoopCost carrying{198.7F, 0.8436F, 57.71F, 1.605F};
  LoopCost rounding{372.7F, 0.8535F, 179.7F, 1.488F};

  float own_scale = 0.7709F;          ///< more for each right row that has its own scale
  float fill = 0.003084F;             ///< per byte from the L2 into an SM
  float fill_from_memory = 0.01778F;  ///< and per byte that one SM draws from device memory
  float copy_latency = 847.7F;        ///< which the stages in flight must cover
  float memory_latency = 8.201F;      ///< more, where the weights come from device memory
  float cached_weight = 0.0001230F;   ///< per byte out of the L2. Many SMs ask for the same tokens at once,
  float cached_token = 3.423e-05F;    ///< and are answered together
  float memory = 0.0002824F;          ///< per byte from or to an H100's memory
  float tile = 737.2F;                ///< filling the pipeline and storing a tile,
  float store = 5.555F;               ///< with this for each right row and warpgroup,
  float trade = 0.2636F;              ///< and this for each right row where lanes must trade their sums
  float next_tile = 137.9F;           ///< a warpgroup's step to a later tile, while the producer runs ahead,
  float next_store = 4.266F;          ///< with this for each right row,
  float next_store_fp8 = 7.698F;      ///< or this in FP8, where tokens have scales too,
  float search = 60.26F;              ///< and this for the narrowest tile, which looks through many groups at once
  float reduce = 5.927F;              ///< per right row and warpgroup, when K is split,
  float rank = 133.0F;                ///< and for each part
  float fixup = 5.816F;               ///< per right row and warpgroup, when stream-K writes or reads them
  float out_of_step = 1.061F;         ///< its wide or FP8 tiles lose by not loading what their neighbours do
  float multicast = 2211.F;           ///< for two CTAs that wait for each other
  float cache_power = 0.5332F;        ///< the share of the L2's time that a long product loses to the power limit,
  float heating = 5.231e+05F;         ///< and how long a product is that loses half of that
  float no_head_start = 622.4F;       ///< when the next kernel finds no room to start early
  float token_prepass = 1784.F;       ///< for a kernel before the product,
  float token_byte = 0.0002932F;      ///< and for each byte that it moves
  float weight_prepass = 3782.F;      ///< Weights are too large for the L2,
  float weight_byte = 0.0003092F;     ///< so this is on an H100's memory
  /// CTAs that each spare place adds to the busiest SM, by uneven placement: for clusters of one, of an even and of an
  /// odd size, with room for two and for more.
  float crowding[3][2] = {{0.4873F, 1.537F}, {0.03761F, 2.187F}, {0.9339F, 1.165F}};
  /// The CTAs that double up are those that found room early. That makes up for it over so many k-blocks,
  float head_start = 96.91F;
  float late_crowding = 0.6617F;  ///< after which they count this much more
};

}  // namespace falchion::detail::cuda
