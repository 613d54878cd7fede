// The cost model's constants, in nanoseconds where they are times. tools/cost_model fits them to an H100's timings,
// and rewrites the numbers here in their order, so this file has no other floating-point literal.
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
  LoopCost tiles16{67.94F, 0.9024F, 195.6F, 2.600F};
  LoopCost tiles8{179.8F, 0.08641F, 123.7F, 1.166F};
  LoopCost tiles8_long{49.91F, 0.1930F, 27.56F, 1.248F};
  LoopCost decoding{258.4F, 0.2015F, 165.1F, 2.131F};
  LoopCost widening{172.8F, 1.173F, 212.4F, 2.127F};
  LoopCost widening_promoted{372.3F, 1.510F, 200.7F, 3.915F};
  LoopCost to_fp8{257.1F, 1.564F, 179.9F, 1.582F};
  LoopCost to_fp8_long{260.8F, 0.7024F, 180.0F, 1.327F};

  float own_scale = 0.3771F;          ///< more for each right row that has its own scale
  float fill = 0.003692F;             ///< per byte from the L2 into an SM
  float fill_from_memory = 0.01699F;  ///< and per byte that one SM draws from device memory
  float copy_latency = 968.7F;        ///< which the stages in flight must cover
  float memory_latency = 21.52F;      ///< more, where the weights come from device memory
  float cached_weight = 0.0001321F;   ///< per byte out of the L2. Many SMs ask for the same tokens at once,
  float cached_token = 7.017e-05F;    ///< and are answered together
  float memory = 0.0002820F;          ///< per byte from device memory
  float round = 1069.F;               ///< filling the pipeline and storing a tile,
  float store = 2.565F;               ///< with this for each right row and warpgroup,
  float trade = 0.1889F;              ///< and this for each right row where lanes must trade their sums
  float reduce = 14.20F;              ///< per right row and warpgroup, when K is split,
  float rank = 88.92F;                ///< and for each part
  float fixup = 5.218F;               ///< per right row and warpgroup, when stream-K writes or reads them
  float out_of_step = 1.050F;         ///< its wide or FP8 tiles lose by not loading what their neighbours do
  float multicast = 2479.F;           ///< for two CTAs that wait for each other,
  float multicast_power = 1.016F;     ///< which draw less power
  float no_head_start = 946.1F;       ///< when the next kernel finds no room to start early
  float token_prepass = 1864.F;       ///< for a kernel before the product,
  float token_byte = 0.0003458F;      ///< and for each byte that it moves
  float weight_prepass = 3240.F;
  float weight_byte = 0.0003095F;
  /// CTAs that each spare place adds to the busiest SM, by uneven placement: for clusters of one, of an even and of an
  /// odd size, with room for two and for more.
  float crowding[3][2] = {{0.2867F, 0.5328F}, {0.008676F, 1.283F}, {0.7233F, 1.114F}};
};

}  // namespace falchion::detail::cuda
