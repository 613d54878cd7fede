// The constants that the Hopper GEMM is compiled for, and the sizes that follow from them.
//
// "Left" and "right" are wgmma's A and B operands. wgmma takes only A from registers, so quantized weights go left and
// are decoded there. A has 64 rows for each warpgroup. B lies in shared memory, in the type that is multiplied, and its
// tile can be 8 to 256 rows wide, so weights also go left when the tokens are few.
#pragma once

#include "common/formats/packed_layout.hpp"
#include "falchion/common/activation.hpp"

namespace falchion::detail {

/// How an operand lies in global memory.
enum class Feed : uint8_t {
  kTile,        ///< its rows run along K
  kTransposed,  ///< K is its slow axis; for 16-bit products only
  kPacked,      ///< in the packed layout; for the left side only
};

/// FP32 scales that change with every 128 columns, and so come with each stage.
enum class StageScales : uint8_t {
  kNone,
  kShared,  ///< one for each 128 rows
  kEach,    ///< one for each row
};

/// How the accumulators reach the result.
enum class GemmStore : uint8_t {
  kDirect,   ///< from registers; for any strides
  kStaged,   ///< through shared memory and TMA, behind the next tile's work; for aligned 16-bit results
  kReduce,   ///< split-K: added up over the CTAs of a cluster
  kProgram,  ///< through an epilogue's instructions
};

inline constexpr int kMaxSplit = 8;  // the largest portable cluster
inline constexpr int kMaxStages = 16;
inline constexpr int kLineBytes = 128;      // of a tile in shared memory, along K
inline constexpr int kSliceBytes = 32;      // of a line, that one wgmma takes
inline constexpr int kKBlockColumns = 128;  // a k-block: the unit in which K is split, scaled and promoted
/// The tensor cores truncate FP8 sums to about 14 bits. Over so many k-blocks that costs under 0.5% on positive data.
inline constexpr int kLongSumKBlocks = 3;

/// Whether gemm/decode/ has a decoder for a format in the packed layout. The portable kernel reads the others.
FALCHION_HOST_DEVICE constexpr bool has_decoder(Format format) {
  const FormatInfo info = info_of(format);
  return info.is_integer() || (has_packed_layout(format) && info.block == (info.is_mx() ? 32 : 16));
}

FALCHION_HOST_DEVICE constexpr bool has_float_decoder(Format format) {
  return has_decoder(format) && !is_integer_format(format);
}

/// An FP8 wgmma takes 32 columns, so only a power of two that covers them all can be moved into the codes.
FALCHION_HOST_DEVICE constexpr bool decodes_to_fp8(Format format) {
  return info_of(format).is_mx() && info_of(format).block == kSliceBytes;
}

/// Formats whose scales are not powers of two reach FP8 only if each weight is rounded.
FALCHION_HOST_DEVICE constexpr bool rounds_to_fp8(Format format) {
  return has_decoder(format) && !info_of(format).is_mx();
}

/// 4-bit MX codes have room to spare in FP8, so their scales move into them with no rounding.
FALCHION_HOST_DEVICE constexpr bool is_exact_in_fp8(Format format) {
  return decodes_to_fp8(format) && info_of(format).elements_per_byte() == 2;
}

/// The type that a format becomes. For exact 4-bit codes it is E5M2, which has the wider range.
FALCHION_HOST_DEVICE constexpr DType to_fp8_type(Format format) {
  return is_exact_in_fp8(format) ? DType::kFloat8E5M2
         : rounds_to_fp8(format) ? DType::kFloat8E4M3FN
                                 : info_of(format).element;
}

struct GemmSide {
  Feed feed;
  DType element;
  Format format;  ///< if packed
  StageScales scales;
  // What an integer format leaves open.
  DType scale = DType::kFloat32;
  bool has_zero_points = false;

  bool operator==(const GemmSide&) const = default;

  FALCHION_HOST_DEVICE static constexpr GemmSide packed(const PackedLayout& layout) {
    const bool open = is_integer_format(layout.format);
    return {Feed::kPacked,      info_of(layout.format).element,        layout.format,
            StageScales::kNone, open ? layout.scale : DType::kFloat32, layout.has_zero_points};
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr IntegerUnit unit() const { return {format, scale, has_zero_points}; }

  /// What 64 packed rows need for either step of a k-block, and where that begins for the second.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int step_bytes() const {
    return is_integer_format(format) ? unit().step_bytes() : PackedLayout::unit_bytes(format);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int second_step_offset() const {
    return is_integer_format(format) ? unit().code_bytes() : step_bytes();
  }

  /// Floats in a stage, for a side of so many rows.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int scale_slots(int rows) const {
    return scales == StageScales::kNone ? 0 : scales == StageScales::kShared ? 4 : greater(rows, 16);
  }
};

struct GemmTile {
  int width;       ///< rows of the right operand
  int warpgroups;  ///< of consumers
  int resident;    ///< the most CTAs that it pays to have on an SM
  bool tokens_left = false;

  bool operator==(const GemmTile&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int height() const { return warpgroups * kGroupRows; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int tokens() const { return tokens_left ? height() : width; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int weight_rows() const { return tokens_left ? width : height(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int consumers() const { return warpgroups * kGroupLanes; }
};

/// One warp is enough to produce. It comes with the rest of a warpgroup only where the consumers need more than an even
/// share of the registers, because setmaxnreg moves them between whole warpgroups.
struct GemmRegisters {
  int resident;
  int threads;
  int consumer;
  int producer;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool moved() const { return consumer != producer; }

  /// For each thread. Each of an SM's four partitions has 512 for every lane, and holds whole warps.
  FALCHION_HOST_DEVICE static constexpr int even_share(int resident, int threads) {
    return 512 / ceil_div(resident * threads, kGroupLanes) / 8 * 8;
  }
};

/// Shared memory holds, in order: each stage's tiles, the store's buffer, each stage's other bytes, the barriers.
/// The first two need the 1024-byte alignment of the 128-byte swizzle.
struct GemmConfig {
  GemmSide left;
  GemmSide right;
  GemmTile tile;
  GemmStore store;
  DType out;
  Activation activation;
  bool grouped;
  bool stream_k = false;   ///< the last tiles' k-blocks are shared evenly, so several CTAs may work on one tile
  bool long_sums = false;  ///< FP8 sums stay in the tensor cores for kLongSumKBlocks, and not for one

  bool operator==(const GemmConfig&) const = default;

  static constexpr int kPieceBytes = 32 * 16;  // a warp's accumulators for eight rows of the right operand
  static constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;
  static constexpr int kChunkColumns = 64;  // of the result, in the store's buffer
  static constexpr int kPatchRows = 32;     // of a chunk, that one warp runs a program over

  // The main loop.

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool packed() const { return left.feed == Feed::kPacked; }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool in_fp8() const {
    return bytes_of(right.element) == 1 && !is_integer(right.element);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool left_in_registers() const {
    return packed() || bytes_of(left.element) != bytes_of(right.element);
  }
  /// A tile of FP8 weights, for 16-bit tokens.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool widens() const { return left_in_registers() && !packed(); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool has_stage_scales() const {
    return left.scales != StageScales::kNone || right.scales != StageScales::kNone;
  }
  /// The accumulators are converted in place from one k-block's weight scales to the next one's.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool rescales() const {
    return widens() && right.element == DType::kBFloat16 && has_stage_scales() && right.scales == StageScales::kNone;
  }
  /// The tensor cores sum each k-block from zero, and that sum is scaled and added to the accumulators in FP32.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool promotes() const {
    return in_fp8() || (has_stage_scales() && !rescales());
  }
  /// The widest tile of packed weights whose long sums have room for a second set of FP32 numbers.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int widest_promoted() const {
    return is_exact_in_fp8(left.format) && !stream_k ? 176 : 160;
  }
  /// Wider ones are promoted into BF16 numbers. That takes more instructions, which pays only where a wider tile saves
  /// decoding.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool carries() const {
    return long_sums && packed() && tile.width > widest_promoted();
  }
  /// A group's last tile is multiplied in a multiple of this. Each width is a loop of its own, and most tiles have the
  /// registers for only two. Long sums of packed weights have them for only one, and are bound by decoding anyway.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int width_step() const {
    if (!grouped || tile.width < (long_sums && packed() ? 192 : 128)) return tile.width;
    return (tile.width == 128 || tile.width == 192) && !carries() ? 64 : 128;
  }
  /// Registers have room to promote this much at a time, of the tile's width or of a group's narrower last tile.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int part_width(int width) const {
    const bool large = !long_sums && (width > 128 || width < tile.width);
    return !large                                                    ? width
           : right.scales == StageScales::kEach && tile.width == 256 ? 64
           : width > 128                                             ? width / 2
                                                                     : lesser(width, 64);
  }
  /// Two CTAs on neighbouring rows of the left operand can each load half of the right one and multicast it.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool can_multicast() const {
    return store != GemmStore::kReduce && !grouped && tile.width >= 128 &&
           (right.feed == Feed::kTile || tile.width % 128 == 0);
  }

  // A stage.

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int line_columns() const { return kLineBytes / bytes_of(right.element); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int right_bytes(int columns) const {
    return tile.width * columns * bytes_of(right.element);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int left_bytes(int columns) const {
    return packed() ? tile.warpgroups * (left.step_bytes() + (columns > kStepColumns ? left.second_step_offset() : 0))
                    : tile.height() * columns * bytes_of(left.element);
  }
  /// Two lines halve the work at the barriers, where that still leaves five stages.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_columns() const {
    const int two = lesser(2 * line_columns(), kKBlockColumns);
    return promotes() || widens() || left_bytes(two) + right_bytes(two) <= 42 * 1024 ? two : line_columns();
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int right_bytes() const { return right_bytes(stage_columns()); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int left_bytes() const { return left_bytes(stage_columns()); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int tile_bytes() const {
    return right_bytes() + (packed() ? 0 : left_bytes());
  }
  /// Groups have many short tiles, and a consumer that loaded its rows' summaries would begin each with a trip to the
  /// L2. So they come with a tile's first stage.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int summary_bytes() const {
    return grouped && packed() ? tile.height() * int{sizeof(RowSummary)} : 0;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int stage_bytes() const {
    return right_bytes() + left_bytes() + summary_bytes() +
           4 * (left.scale_slots(tile.height()) + right.scale_slots(tile.width));
  }

  // The store.

  /// Where a CTA receives its share of the cluster's partial sums.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int pieces() const { return tile.consumers() / 32 * (tile.width / 8); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int inbox_bytes() const { return (pieces() + kMaxSplit) * kPieceBytes; }
  /// A large inbox would cost too many stages. It takes over their memory instead, at the price of a cluster barrier.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool inbox_reuses_stages() const { return pieces() > 32; }

  /// A warpgroup's accumulators go through shared memory in chunks of this much of the width.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int chunk_width() const { return lesser(tile.width & -tile.width, 64); }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int chunk_row_bytes() const {
    return kChunkColumns * (store == GemmStore::kProgram ? 4 : is_gated(activation) ? 1 : 2);
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int chunk_bytes() const { return chunk_width() * chunk_row_bytes(); }
  /// All of them at once, unless that costs the fourth stage.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int buffered_chunks() const {
    constexpr int kMostShared = 227 * 1024;
    if (store == GemmStore::kProgram) return 1;
    const int all = tile.width / chunk_width();
    const int room = kMostShared - 4 * stage_bytes() - kBarrierBytes;
    return all * tile.warpgroups * chunk_bytes() <= room ? all : ceil_div(all, 2);
  }

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int store_bytes() const {
    if (store == GemmStore::kDirect) return 0;
    if (store == GemmStore::kReduce) return inbox_reuses_stages() ? 0 : inbox_bytes();
    return tile.warpgroups * buffered_chunks() * chunk_bytes();
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int shared_bytes(int stages) const {
    return stages * stage_bytes() + store_bytes() + kBarrierBytes;
  }

  // Registers.

  /// The registers that hold accumulators, with those for one k-block's sums and scales if the loop promotes.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int accumulators() const {
    const int scales = right.scales == StageScales::kEach ? part_width(tile.width) / 4 : 0;
    const int second = carries() ? tile.width / 2 : promotes() ? part_width(tile.width) : 0;
    return (tile.width + second) / 2 + scales;
  }
  /// What decoding needs beside long sums. Only INT4 with one block in a unit fits the widest tile.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int long_decoding_registers() const {
    if (!carries()) return !is_exact_in_fp8(left.format) ? 40 : tile.width < 96 ? 24 : 12;
    if (info_of(left.format).elements_per_byte() == 1) return 32;
    return is_integer_format(left.format) && left.unit().blocks() <= 1 ? 8 : 16;
  }
  /// With fewer a consumer spills.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr int least_registers() const {
    const int operand = !left_in_registers()           ? 0
                        : widens()                     ? (has_stage_scales() ? 56 : 48)
                        : long_sums                    ? long_decoding_registers()
                        : !in_fp8()                    ? 32
                        : is_exact_in_fp8(left.format) ? 8
                                                       : 24;
    const int schedule = grouped ? (packed() || long_sums ? 8 : 4) : stream_k ? 16 : 0;
    // A program's addresses stay in registers through the main loop. One that decodes and promotes has none to spare.
    const bool program = store == GemmStore::kProgram;
    const int crowded = program && left_in_registers() && promotes() ? 8 : 0;
    return accumulators() + 36 + greater(operand, program ? 32 : 0) + schedule + crowded;
  }
  /// A small product's last instructions take a tenth of its time, with nothing to hide them. So where registers allow,
  /// threads work out where their results go while they wait for the first stage.
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool prepares_store() const {
    return (store == GemmStore::kDirect || store == GemmStore::kReduce) &&
           registers().consumer >= least_registers() + 8;
  }
  [[nodiscard]] FALCHION_HOST_DEVICE constexpr GemmRegisters registers() const {
    const int wanted = lesser(least_registers() + (store == GemmStore::kProgram ? 52 : in_fp8() ? 8 : 0), 256);
    const int least_producer = grouped || has_stage_scales() ? 40 : 32;
    for (int resident = tile.resident;; --resident) {
      const int even = GemmRegisters::even_share(resident, tile.consumers() + 32);
      if (even >= wanted) return {resident, tile.consumers() + 32, even, even};
      const int threads = tile.consumers() + kGroupLanes;
      const int pool = GemmRegisters::even_share(resident, threads) * (tile.warpgroups + 1);
      const int consumer = (pool - least_producer) / tile.warpgroups / 8 * 8;
      if (consumer >= wanted || resident == 1) return {resident, threads, consumer, pool - consumer * tile.warpgroups};
    }
  }
};

}  // namespace falchion::detail
