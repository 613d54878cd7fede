// What the vector kernels compute with. Like each -inl.hpp, kernels.cpp includes it once for every instruction set.
//
// A lane belongs to a pair of neighbouring rows, as four lanes do on the GPU. So a sum never crosses lanes, a token's
// column is one broadcast, and the order of the additions does not depend on the width of a vector. A tile is the rows
// that one vector's lanes cover, and its two sides are its even rows and its odd ones.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<int32_t> kIntegers;
constexpr hn::ScalableTag<uint16_t> kHalves;
constexpr hn::ScalableTag<uint8_t> kBytes;

using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Bytes = hn::Vec<decltype(kBytes)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kTileRows = 2 * kLanes;
constexpr int kTiles = kGroupRows / kTileRows;

HWY_INLINE Floats as_floats(auto vector) { return hn::BitCast(kFloats, vector); }
HWY_INLINE Words as_words(auto vector) { return hn::BitCast(kWords, vector); }
HWY_INLINE Bytes as_bytes(auto vector) { return hn::BitCast(kBytes, vector); }

/// GCC loads a mask of floats from memory, where it would spend three instructions on building one of integers.
HWY_INLINE Floats masked(Words words, uint32_t mask) {
  return hn::And(as_floats(words), hn::Set(kFloats, float_of(mask)));
}

/// A number for each row of a tile.
struct alignas(sizeof(Floats)) PerRow {
  Floats side[2];

  HWY_INLINE void add_product(const PerRow& a, const PerRow& b) {
    side[0] = hn::MulAdd(a.side[0], b.side[0], side[0]);
    side[1] = hn::MulAdd(a.side[1], b.side[1], side[1]);
  }
};

HWY_INLINE void clear(PerRow* sums, int count) {
  FALCHION_UNROLL
  for (int i = 0; i < count; ++i) sums[i].side[0] = sums[i].side[1] = hn::Zero(kFloats);
}

using ByteTable = std::array<uint8_t, 16>;

template <class Entry>
constexpr ByteTable table_of(Entry entry) {
  ByteTable table{};
  for (int i = 0; i < 16; ++i) table[i] = uint8_t(entry(i));
  return table;
}

HWY_INLINE Bytes load_table(const ByteTable& table) { return hn::LoadDup128(kBytes, table.data()); }
HWY_INLINE Bytes look_up(const ByteTable& table, Bytes index) { return hn::TableLookupBytes(load_table(table), index); }

/// Bits `From` and up of each byte, moved to bit `To` and masked.
template <int From, int To>
HWY_INLINE Bytes move_bits(Bytes bytes, uint8_t mask) {
  auto halves = hn::BitCast(kHalves, bytes);  // x86 shifts nothing narrower, and the mask drops what crosses over
  if constexpr (From > To) halves = hn::ShiftRight<From - To>(halves);
  if constexpr (From < To) halves = hn::ShiftLeft<To - From>(halves);
  return as_bytes(masked(as_words(halves), mask * 0x01010101U));
}

/// The 16 bytes at `first + i * stride` become the vector's 128-bit block i.
template <class D>
HWY_INLINE hn::Vec<D> gather_blocks(D d, const uint8_t* first, int stride) {
  if constexpr (hn::MaxLanes(d) == 16) {
    return hn::LoadU(d, first);
  } else {
    const hn::Half<D> half;
    const uint8_t* const middle = first + hn::MaxLanes(half) / 16 * stride;
    return hn::Combine(d, gather_blocks(half, middle, stride), gather_blocks(half, first, stride));
  }
}

/// Gives each lane the 16 bytes at `first + lane * stride`, as eight units of two bytes, after `order` if there is one.
/// In each 128-bit block, `out[i]` has its four lanes' unit 2i, then their unit 2i + 1. Widening its lower or upper
/// half therefore puts a unit in its own lane.
HWY_INLINE void transpose(const uint8_t* first, int stride, Bytes (&out)[4], const ByteTable* order = nullptr) {
  hn::Vec<decltype(kHalves)> in[4];
  FALCHION_UNROLL
  for (int i = 0; i < 4; ++i) {
    Bytes bytes = gather_blocks(kBytes, first + i * stride, 4 * stride);
    if (order != nullptr) bytes = hn::TableLookupBytes(bytes, load_table(*order));
    in[i] = hn::BitCast(kHalves, bytes);
  }
  const Words early[2] = {as_words(hn::InterleaveLower(kHalves, in[0], in[1])),
                          as_words(hn::InterleaveLower(kHalves, in[2], in[3]))};
  const Words late[2] = {as_words(hn::InterleaveUpper(kHalves, in[0], in[1])),
                         as_words(hn::InterleaveUpper(kHalves, in[2], in[3]))};
  out[0] = as_bytes(hn::InterleaveLower(kWords, early[0], early[1]));
  out[1] = as_bytes(hn::InterleaveUpper(kWords, early[0], early[1]));
  out[2] = as_bytes(hn::InterleaveLower(kWords, late[0], late[1]));
  out[3] = as_bytes(hn::InterleaveUpper(kWords, late[0], late[1]));
}

/// The first units of two transposed vectors, and then their second units.
HWY_INLINE void by_units(Bytes a, Bytes b, Bytes (&out)[2]) {
  const hn::ScalableTag<uint64_t> d;
  out[0] = as_bytes(hn::InterleaveLower(d, hn::BitCast(d, a), hn::BitCast(d, b)));
  out[1] = as_bytes(hn::InterleaveUpper(d, hn::BitCast(d, a), hn::BitCast(d, b)));
}

// Two neighbouring columns of one side of a tile, in either of two types.

struct FloatPair {
  Floats first;
  Floats second;
};

struct BFloatPair {
  Words both;
};

HWY_INLINE FloatPair widened(FloatPair pair) { return pair; }
HWY_INLINE FloatPair widened(BFloatPair pair) {
  return {as_floats(hn::ShiftLeft<16>(pair.both)), masked(pair.both, 0xFFFF0000)};
}

/// For values that BF16 holds exactly.
HWY_INLINE BFloatPair narrowed(BFloatPair pair) { return pair; }
HWY_INLINE BFloatPair narrowed(FloatPair pair) {
  return {hn::ShiftRight<16>(as_words(pair.first)) | as_words(pair.second)};
}

// The two kinds of arithmetic. Each turns a pair into kPairWords vectors, and multiplies one by a word of a token.

struct Fp32Arithmetic {
  static constexpr int kPairWords = 2;

  static HWY_INLINE Words word_of(auto pair, int i) {
    return as_words(i == 0 ? widened(pair).first : widened(pair).second);
  }
  static HWY_INLINE Floats multiply_add(Words weights, Word token, Floats sums) {
    return hn::MulAdd(as_floats(weights), hn::Set(kFloats, float_of(token)), sums);
  }
};

#if HWY_NATIVE_DOT_BF16
/// Twice the products of an FMA in one instruction. They are exact and the sums are FP32, but subnormals are flushed.
struct Bf16Arithmetic {
  static constexpr int kPairWords = 1;

  static HWY_INLINE Words word_of(auto pair, int /*i*/) { return narrowed(pair).both; }
  static HWY_INLINE Floats multiply_add(Words weights, Word token, Floats sums) {
    const hn::ScalableTag<hwy::bfloat16_t> d;
    Floats unused = hn::Zero(kFloats);
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(d, weights), hn::BitCast(d, hn::Set(kWords, token)), sums,
                                         unused);
  }
};
#endif
