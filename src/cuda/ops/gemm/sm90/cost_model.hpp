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
  LoopCost tiles16{65.62F, 0.8579F, 192.8F, 2.605F};
  LoopCost tiles8{180.7F, 0.05954F, 123.0F, 1.168F};
  LoopCost tiles8_long{44.87F, 0.1874F, 22.71F, 1.252F};
  LoopCost decoding{259.9F, 0.1581F, 164.6F, 2.132F};
  LoopCost widening{171.4F, 1.154F, 208.8F, 2.152F};
  LoopCost widening_promoted{373.5F, 1.439F, 199.1F, 3.922F};
  LoopCost rescaling{330.0F, 1.300F, 240.0F, 2.450F};
  LoopCost to_fp8{252.6F, 1.613F, 180.0F, 1.580F};
  LoopCost to_fp8_long{263.8F, 0.6355F, 179.7F, 1.331F};
  LoopCost carrying{264.0F, 1.000F, 200.0F, 1.420F};
  LoopCost rounding{300.0F, 1.000F, 240.0F, 1.420F};

  float own_scale = 0.3779F;          ///< more for each right row that has its own scale
  float fill = 0.003335F;             ///< per byte from the L2 into an SM
  float fill_from_memory = 0.01693F;  ///< and per byte that one SM draws from device memory
  float copy_latency = 971.4F;        ///< which the stages in flight must cover
  float memory_latency = 14.29F;      ///< more, where the weights come from device memory
  float cached_weight = 0.0001321F;   ///< per byte out of the L2. Many SMs ask for the same tokens at once,
  float cached_token = 7.005e-05F;    ///< and are answered together
  float memory = 0.0002824F;          ///< per byte from device memory
  float round = 1082.F;               ///< filling the pipeline and storing a tile,
  float store = 2.544F;               ///< with this for each right row and warpgroup,
  float trade = 0.1651F;              ///< and this for each right row where lanes must trade their sums
  float reduce = 14.21F;              ///< per right row and warpgroup, when K is split,
  float rank = 89.76F;                ///< and for each part
  float fixup = 5.223F;               ///< per right row and warpgroup, when stream-K writes or reads them
  float out_of_step = 1.049F;         ///< its wide or FP8 tiles lose by not loading what their neighbours do
  float multicast = 2486.F;           ///< for two CTAs that wait for each other,
  float multicast_power = 1.016F;     ///< which draw less power
  float no_head_start = 940.3F;       ///< when the next kernel finds no room to start early
  float token_prepass = 1844.F;       ///< for a kernel before the product,
  float token_byte = 0.0003451F;      ///< and for each byte that it moves
  float weight_prepass = 3295.F;
  float weight_byte = 0.0003092F;
  /// CTAs that each spare place adds to the busiest SM, by uneven placement: for clusters of one, of an even and of an
  /// odd size, with room for two and for more.
  float crowding[3][2] = {{0.2827F, 0.5279F}, {0.004034F, 1.287F}, {0.7274F, 1.124F}};
  /// The CTAs that double up are those that found room early. That makes up for it over so many k-blocks,
  float head_start = 50.27F;
  float late_crowding = 0.7679F;  ///< after which they count this much more
};

}  // namespace falchion::detail::cuda
