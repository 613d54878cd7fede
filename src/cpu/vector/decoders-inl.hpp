// A decoder for each layout of weights. It serves one group of rows, a tile and a step at a time:
//
//     load(tile, step)               transposes that step's codes, and reads its scales
//     decode(slice, quarter, side)   pairs `quarter` and `4 + quarter` of the eight in a slice of 16 columns
//     scale(slice, side)             what those are still to be multiplied by
//     is_ordinary()                  false if the group must go to the plain loops. It may learn that as it decodes
//
// load() and the loop round decode() are compiled apart, and meet in the L1 cache: together they would not fit AVX2's
// registers.

/// How a decoder's pairs come by their scales.
enum class Scaling : uint8_t {
  kExactly,  ///< a code times its scale is exact in BF16
  kInSums,   ///< it is not, but a scale covers a whole K block, and can multiply that block's sums
  kAlready,  ///< scale() is 1
};

/// A step of a tile, with a code in each byte, as [slice][quarter][side]. A vector's two units are pairs `quarter` and
/// `4 + quarter` of the slice.
using StepCodes = Bytes[kStepSlices][4][2];

/// The bytes that a pair of rows has in one plane of LaneCodes.
constexpr int kPairBytes = 4 * sizeof(Words4);

/// The hardware's own prefetching stops at the end of each page, so this asks for what lies some steps ahead.
HWY_INLINE void prefetch_after(const uint8_t* first, int bytes) {
  constexpr int kDistance = 8192;
  FALCHION_UNROLL
  for (int line = 0; line < bytes; line += 64) hwy::Prefetch(first + kDistance + line);
}

template <class Layout>
HWY_NOINLINE void load_nibbles(const uint8_t* codes, int tile, StepCodes& out) {
  // A word has a place's two columns in its two halves. This brings the halves' low bytes together, and their high
  // bytes, and puts the words that hold the same slices side by side.
  static constexpr ByteTable kByColumns = {0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15};
  const uint8_t* const first = codes + tile * kLanes * kPairBytes;
  prefetch_after(first, kLanes * kPairBytes);
  for (int quarter = 0; quarter < 4; ++quarter) {
    Bytes bytes[4];
    transpose(first + quarter * sizeof(Words4), kPairBytes, bytes, &kByColumns);
    FALCHION_UNROLL
    for (int slice = 0; slice < kStepSlices; slice += 2) {
      Bytes places[4];
      split_places(Layout{}, bytes[slice], bytes[slice + 1], places);
      FALCHION_UNROLL
      for (int place = 0; place < 4; ++place) out[slice + place % 2][quarter][place / 2] = places[place];
    }
  }
}

HWY_NOINLINE void load_bytes(const uint8_t* codes, int tile, StepCodes& out) {
  const uint8_t* const first = codes + tile * kLanes * kPairBytes;
  const uint8_t* const second = first + kGroupLanes * sizeof(Words4);
  prefetch_after(first, kLanes * kPairBytes);
  prefetch_after(second, kLanes * kPairBytes);
  for (int quarter = 0; quarter < 4; ++quarter) {
    Bytes planes[2][4];
    transpose(first + quarter * sizeof(Words4), kPairBytes, planes[0]);
    transpose(second + (quarter ^ 1) * sizeof(Words4), kPairBytes, planes[1]);
    FALCHION_UNROLL
    for (int slice = 0; slice < kStepSlices; ++slice) {
      by_units(planes[0][slice], planes[1][slice], out[slice][quarter]);
    }
  }
}

/// Whether each row's scales have biased exponents from `lowest` to `highest`, by its RowSummary.
bool scales_lie_within(const GroupProduct& product, int lowest, int highest) {
  const int64_t offset = product.weight.operand().packed_layout().summary_offset(product.first_row);
  const std::span rows(reinterpret_cast<const RowSummary*>(product.weight.packed() + offset), product.rows());
  bool within = true;
  for (const RowSummary row : rows) within &= (row.top <= highest) & (row.top - row.exponent_range >= lowest);
  return within;
}

constexpr int kLowestExponent = 127 - kScaleExponentLimit;
constexpr int kHighestExponent = 127 + kScaleExponentLimit;

/// NVFP4 and the MX formats.
template <Format F>
class ByteScaledDecoder {
  using Traits = FormatTraits<F>;
  using Scales = LaneScales<F>;

 public:
  static constexpr Scaling kScaling = Scaling::kExactly;
  static constexpr bool kIsRowMajor = false;

  explicit ByteScaledDecoder(const GroupProduct& product)
      : units_(product.weight.units(product.first_row)),
        ordinary_(Traits::kMx ? scales_lie_within(product, kLowestExponent, kHighestExponent)
                              : scales_lie_within(product, -RowSummary::kInfinite, RowSummary::kNan - 1)) {}

  [[nodiscard]] bool is_ordinary() const { return ordinary_; }

  HWY_INLINE void load(int tile, int step) {
    const uint8_t* const unit = units_ + int64_t{step} * PackedLayout::unit_bytes(F);
    Traits::kPerByte == 2 ? load_nibbles<Fp4Word<F>>(unit, tile, codes_) : load_bytes(unit, tile, codes_);
    const uint8_t* const scales = unit + Scales::offset(4 * kLanes * tile);
    prefetch_after(scales, kLanes * sizeof(Scales));
    if constexpr (Scales::kWords == 1) {
      scales_[0] = as_words(hn::LoadU(kBytes, scales));
    } else {
      hn::LoadInterleaved2(kWords, reinterpret_cast<const uint32_t*>(scales), scales_[0], scales_[1]);
    }
  }

  /// The scale's bits go where FP32 has them. That makes 0 of the least E8M0, which here only zeros may have.
  [[nodiscard]] HWY_INLINE Floats scale(int slice, int side) const {
    constexpr int kPlace = Traits::kMx ? 23 : 23 - Float8E4M3FN::kMantissaBits;
    const int block = slice * 16 / Traits::kBlock;
    const int turn = Scales::turn_of(side, block);
    const Words word = scales_[Scales::word_of(side, block)];
    const Words placed =
        turn <= kPlace ? hn::ShiftLeftSame(word, kPlace - turn) : hn::RotateRightSame(word, turn - kPlace);
    const Floats magnitude = masked(placed, Scales::kMagnitude << kPlace);
    return Traits::kMx ? magnitude : magnitude * hn::Set(kFloats, power_of_two(127 - Traits::Scale::kBias));
  }

  [[nodiscard]] HWY_INLINE TwoPairs<BFloatPair> decode(int slice, int quarter, int side) const {
    const Bytes codes = codes_[slice][quarter][side];
    if constexpr (Traits::kPerByte == 2) {
      return tables_.decode(codes, 2 * side + slice % 2);
    } else {
      return decode_fp8<typename Traits::Element>(codes);
    }
  }

 private:
  StepCodes codes_;
  Fp4Tables<Fp4Word<F>> tables_;
  Words scales_[Scales::kWords];
  const uint8_t* units_;
  bool ordinary_;
};

/// E4M3 in rows, with a scale for each K block or row. Such formats are packed as plain tensors.
class RowMajorFp8Decoder {
 public:
  static constexpr Scaling kScaling = Scaling::kInSums;
  static constexpr bool kIsRowMajor = true;

  static bool takes(const GemmOperand& weight) {
    return weight.data.dtype == DType::kFloat8E4M3FN && is_floating(weight.scale.dtype) &&
           (weight.block.columns % kBlockColumns == 0 || weight.block.columns >= weight.columns);
  }

  explicit RowMajorFp8Decoder(const GroupProduct& product) : weight_(product.weight) {
    for (int i = 0; i < kGroupRows; ++i) {
      const int row = product.first_row + lesser(i, product.rows() - 1);  // the last row stands in for those after it
      rows_[i] = {weight_.data(row), weight_.scales(row)};
    }
  }

  [[nodiscard]] bool is_ordinary() const {
    const bool has_nan = !hn::AllFalse(kBytes, largest_code_ == hn::Set(kBytes, 0x7F));
    return !has_nan && hn::AllTrue(kFloats, largest_scale_ < hn::Set(kFloats, power_of_two(kScaleExponentLimit)));
  }

  HWY_NOINLINE void load(int tile, int step) {
    // Rows a power of two apart would evict each other between the transposes' passes, so each is first copied.
    HWY_ALIGN uint8_t copy[kTileRows][kStepColumns];
    const int first = step * kStepColumns;
    const int columns = int(lesser(weight_.operand().columns - first, kStepColumns));
    const int64_t stride = weight_.operand().data.column_stride;
    const Row* const rows = rows_ + tile * kTileRows;
    if (columns < kStepColumns || stride != 1) {
      std::memset(copy, 0, sizeof(copy));
      for (int i = 0; i < kTileRows; ++i) {
        for (int j = 0; j < columns; ++j) copy[i][j] = rows[i].codes[(first + j) * stride];
      }
    } else {
      for (int i = 0; i < kTileRows; ++i) {
        const uint8_t* const codes = rows[i].codes + first;
        __builtin_prefetch(codes + kPrefetchBytes, 0, 2);
        for (int j = 0; j < kStepColumns; j += sizeof(Bytes)) {
          hn::Store(hn::LoadU(kBytes, codes + j), kBytes, copy[i] + j);
        }
      }
    }

    static constexpr ByteTable kFourApart = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
    Bytes largest = largest_code_;
    for (int i = 0; i < 2 * kStepSlices; ++i) {
      Bytes quarters[4];
      transpose(&copy[i % 2][i / 2 * 16], 2 * kStepColumns, quarters, &kFourApart);
      FALCHION_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        codes_[i / 2][quarter][i % 2] = quarters[quarter];
        largest = hn::Max(largest, move_bits<0, 0>(quarters[quarter], 0x7F));
      }
    }
    largest_code_ = largest;

    tile_ = tile;
    if (first % weight_.operand().block.columns == 0) load_scales(rows, weight_.scale_offset(first));
  }

  [[nodiscard]] HWY_INLINE Floats scale(int /*slice*/, int side) const { return scales_[tile_].side[side]; }

  [[nodiscard]] HWY_INLINE TwoPairs<BFloatPair> decode(int slice, int quarter, int side) const {
    return decode_fp8<Float8E4M3FN>(codes_[slice][quarter][side]);
  }

 private:
  static constexpr int kPrefetchBytes = 192;

  struct Row {
    const uint8_t* codes;
    const uint8_t* scales;
  };

  HWY_INLINE void load_scales(const Row* rows, int64_t offset) {
    HWY_ALIGN float scales[kTileRows];
    const DType dtype = weight_.operand().scale.dtype;
    for (int i = 0; i < kTileRows; ++i) scales[i] = scale_value<Format::kFp8Row>(rows[i].scales + offset, dtype);
    hn::LoadInterleaved2(kFloats, scales, scales_[tile_].side[0], scales_[tile_].side[1]);
    // As integers, so that NaN is largest.
    for (const Floats side : scales_[tile_].side) {
      largest_scale_ = as_floats(hn::Max(as_words(largest_scale_), as_words(hn::Abs(side))));
    }
  }

  StepCodes codes_;
  PerRow scales_[kTiles];
  Bytes largest_code_ = hn::Zero(kBytes);
  Floats largest_scale_ = hn::Zero(kFloats);
  Row rows_[kGroupRows];
  const OperandMatrix& weight_;
  int tile_ = 0;
};

/// Integer codes of either width, under scales of any type.
class IntegerDecoder {
 public:
  static constexpr Scaling kScaling = Scaling::kAlready;
  static constexpr bool kIsRowMajor = false;

  static bool takes(const GemmOperand& weight) { return weight.block.columns >= kStepColumns / 2; }

  explicit IntegerDecoder(const GroupProduct& product)
      : layout_(product.weight.operand().packed_layout()),
        unit_(layout_.integer_unit()),
        units_(product.weight.units(product.first_row)),
        unit_bytes_(unit_.bytes()),
        step_bytes_(unit_.step_bytes()),
        blocks_(unit_.blocks()),
        nibbles_(info_of(layout_.format).elements_per_byte() == 2) {
    // round() knows neither overflow nor subnormal numbers. A multiple of an FP16 scale needs no rounding among those.
    const DType type = product.weight.operand().integers.value_type;
    const bool to_half = type == DType::kFloat16;
    ordinary_ = scales_lie_within(product, to_half && layout_.scale != type ? 127 - 14 : kLowestExponent,
                                  to_half ? 127 + 7 : kHighestExponent);
    splitter_ =
        type == DType::kFloat32 ? 0 : power_of_two(23 - (to_half ? Float16::kMantissaBits : BFloat16::kMantissaBits));
    for (int tile = 0; blocks_ == 0 && tile < kTiles; ++tile) {
      const int row = product.first_row + tile * kTileRows;
      const uint8_t* const matrix = product.weight.packed();
      load_block(matrix + layout_.row_scale_offset(row), matrix + layout_.row_zero_point_offset(row), tiles_[tile][0]);
      tiles_[tile][1] = tiles_[tile][0];
    }
  }

  [[nodiscard]] bool is_ordinary() const { return ordinary_; }

  /// A tile's steps must come in order.
  HWY_NOINLINE void load(int tile, int step) {
    const uint8_t* const unit = units_ + int64_t{step / 2} * unit_bytes_;
    (nibbles_ ? load_nibbles<NibbleFp4> : load_bytes)(unit + step % 2 * step_bytes_, tile, codes_);
    halves_ = tiles_[tile];
    for (int half = 0; blocks_ != 0 && half < 2; ++half) {
      const int quarters = (step % 2 * 2 + half) * blocks_;  // of a block
      if (quarters % 4 != 0) {
        halves_[half] = halves_[half ^ 1];
        continue;
      }
      const int row = tile * kTileRows;
      const uint8_t* const scales = unit + unit_.scale_offset(quarters / 4, row);
      const uint8_t* const zero_points = unit + unit_.zero_point_offset(quarters / 4, row);
      prefetch_after(scales, kTileRows * bytes_of(layout_.scale));
      if (layout_.has_zero_points) prefetch_after(zero_points, kTileRows);
      load_block(scales, zero_points, halves_[half]);
    }
  }

  [[nodiscard]] HWY_INLINE Floats scale(int /*slice*/, int /*side*/) const { return hn::Set(kFloats, 1); }

  [[nodiscard]] HWY_INLINE TwoPairs<FloatPair> decode(int slice, int quarter, int side) const {
    const Bytes codes = codes_[slice][quarter][side];
    return {values(decode_unsigned(codes, 0), slice / 2, side), values(decode_unsigned(codes, 1), slice / 2, side)};
  }

 private:
  struct Block {
    Floats scale[2];
    Floats zero_point[2];
  };

  HWY_INLINE void load_block(const uint8_t* scales, const uint8_t* zero_points, Block& block) const {
    const hn::Rebind<uint16_t, decltype(kWords)> half_words;
    if (layout_.scale == DType::kFloat32) {
      hn::LoadInterleaved2(kFloats, reinterpret_cast<const float*>(scales), block.scale[0], block.scale[1]);
    } else if (layout_.scale == DType::kBFloat16) {
      const FloatPair sides = widened(BFloatPair{as_words(hn::LoadU(kBytes, scales))});
      block.scale[0] = sides.first;
      block.scale[1] = sides.second;
    } else {
      const hn::Rebind<hwy::float16_t, decltype(kFloats)> d;
      const auto* const halves = reinterpret_cast<const hwy::float16_t*>(scales);
      const Floats early = hn::PromoteTo(kFloats, hn::LoadU(d, halves));
      const Floats late = hn::PromoteTo(kFloats, hn::LoadU(d, halves + kLanes));
      block.scale[0] = hn::ConcatEven(kFloats, late, early);
      block.scale[1] = hn::ConcatOdd(kFloats, late, early);
    }
    auto both = hn::Set(kIntegers, nibbles_ ? 0x0808 : 0x8080);
    if (layout_.has_zero_points) {
      both = hn::PromoteTo(kIntegers, hn::LoadU(half_words, reinterpret_cast<const uint16_t*>(zero_points)));
    }
    block.zero_point[0] = hn::ConvertTo(kFloats, both & hn::Set(kIntegers, 0xFF));
    block.zero_point[1] = hn::ConvertTo(kFloats, hn::ShiftRight<8>(both));
  }

  /// To the tokens' type, ties to even. Next to `value * splitter_`, FP32 has room for just that many of its bits.
  [[nodiscard]] HWY_INLINE Floats round(Floats value) const {
    const Floats splitter = hn::Set(kFloats, splitter_);
    return hn::MulAdd(value, splitter, hn::NegMulAdd(value, splitter, value));
  }

  [[nodiscard]] HWY_INLINE FloatPair values(FloatPair codes, int half, int side) const {
    const Block& block = halves_[half];
    return {round((codes.first - block.zero_point[side]) * block.scale[side]),
            round((codes.second - block.zero_point[side]) * block.scale[side])};
  }

  StepCodes codes_;
  Block tiles_[kTiles][2];  ///< the blocks of the two halves of each tile's latest step
  Block* halves_ = nullptr;
  PackedLayout layout_;
  IntegerUnit unit_;
  const uint8_t* units_;
  int unit_bytes_;
  int step_bytes_;
  int blocks_;
  bool nibbles_;
  float splitter_;
  bool ordinary_;
};
