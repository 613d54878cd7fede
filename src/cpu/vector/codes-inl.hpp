// From transposed bytes to numbers. Every floating-point code is a normal BF16 number or zero, and table lookups give
// its two bytes.

/// The two units of a transposed vector.
template <class Pair>
struct TwoPairs {
  Pair lower;
  Pair upper;
};

HWY_INLINE TwoPairs<BFloatPair> join_bytes(Bytes low, Bytes high) {
  return {{as_words(hn::InterleaveLower(kBytes, low, high))}, {as_words(hn::InterleaveUpper(kBytes, low, high))}};
}

template <class Element>
constexpr int bfloat_bits(int code) {
  return int(bits_of(float(Element::from_bits(code))) >> 16);
}

/// Takes the four places of `Fp4Word`s apart, given the `low` and `high` bytes of their halves, to a code in each byte.
HWY_INLINE void split_places(NibbleFp4 /*layout*/, Bytes low, Bytes high, Bytes (&places)[4]) {
  places[0] = move_bits<0, 0>(low, 15);
  places[1] = move_bits<4, 0>(low, 15);
  places[2] = move_bits<0, 0>(high, 15);
  places[3] = move_bits<4, 0>(high, 15);
}

/// With places a to d, signs in capitals, and B and C belonging to the word's other half, the bits are:
///
///     low: a1 a0 C  d0 D  B  d2 d1        high: A  c2 c1 c0 b2 b1 b0 a2
///
/// A code's bits come out in the order that takes fewest shifts, which kBitOrder records for the lookup.
HWY_INLINE void split_places(ScatteredFp4 /*layout*/, Bytes low, Bytes high, Bytes (&places)[4]) {
  static constexpr ByteTable kOtherHalf = table_of([](int i) { return i ^ 1; });
  const Bytes other = hn::TableLookupBytes(low, load_table(kOtherHalf));
  places[0] = move_bits<0, 0>(high, 1) | move_bits<6, 1>(low, 6) | move_bits<7, 3>(high, 8);
  places[1] = move_bits<2, 0>(other, 1) | move_bits<1, 1>(high, 14);
  places[2] = move_bits<4, 0>(high, 7) | move_bits<5, 3>(other, 8);
  places[3] = move_bits<0, 0>(low, 11) | move_bits<4, 2>(low, 4);
}

/// For each place, which bit of the code each bit of split_places()' result is.
template <class Layout>
constexpr int kBitOrder[4][4] = {{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 2, 3}};
template <>
constexpr int kBitOrder<ScatteredFp4>[4][4] = {{2, 0, 1, 3}, {3, 0, 1, 2}, {0, 1, 2, 3}, {1, 2, 0, 3}};

/// Looks up split_places()' results. A decoder holds one, so that each table is a single load.
template <class Layout>
class Fp4Tables {
 public:
  Fp4Tables() {
    static constexpr auto kTables = [] {
      std::array<std::array<ByteTable, 2>, 4> tables{};
      for (int i = 0; i < 4 * 16; ++i) {
        int code = 0;
        for (int bit = 0; bit < 4; ++bit) code |= (i >> bit & 1) << kBitOrder<Layout>[i / 16][bit];
        tables[i / 16][0][i % 16] = uint8_t(bfloat_bits<Float4E2M1FN>(code));
        tables[i / 16][1][i % 16] = uint8_t(bfloat_bits<Float4E2M1FN>(code) >> 8);
      }
      return tables;
    }();
    for (int i = 0; i < 8; ++i) tables_[i / 2][i % 2] = load_table(kTables[i / 2][i % 2]);
  }

  [[nodiscard]] HWY_INLINE TwoPairs<BFloatPair> decode(Bytes codes, int place) const {
    return join_bytes(hn::TableLookupBytes(tables_[place][0], codes), hn::TableLookupBytes(tables_[place][1], codes));
  }

 private:
  Bytes tables_[4][2];
};

/// For finite codes. BF16's low byte is the code's last bits, and its high byte follows from the first five. Codes
/// under 16, which include the subnormal ones, are then corrected from tables.
template <class Element>
HWY_INLINE TwoPairs<BFloatPair> decode_fp8(Bytes codes) {
  constexpr int kLowBits = Element::kMantissaBits + 1;
  static constexpr auto kAsNormal = [](int code) { return (code << (8 - kLowBits)) + ((127 - Element::kBias) << 7); };
  static constexpr auto kError = [](int code) { return kAsNormal(code) ^ bfloat_bits<Element>(code); };
  static constexpr ByteTable kHigh = table_of([](int top) { return kAsNormal(top % 8 << 4) >> 8 | top / 8 << 7; });
  static constexpr ByteTable kLowError = table_of(kError);
  static constexpr ByteTable kHighError = table_of([](int code) { return kError(code) >> 8; });

  const Bytes magnitudes = move_bits<0, 0>(codes, 0x7F);
  const Bytes low = move_bits<0, 8 - kLowBits>(codes, uint8_t(0xFF << (8 - kLowBits)));
  Bytes high = look_up(kHigh, move_bits<4, 0>(codes, 15));
  if constexpr (kLowBits == 3) high = high | move_bits<3, 0>(codes, 1);
  // From 16 up the top bit is set, and a lookup gives 0.
  Bytes index = magnitudes + hn::Set(kBytes, 0x70);
  if (!HWY_ARCH_X86) index = move_bits<0, 0>(index, 0x8F);  // x86 ignores the bits between
  return join_bytes(low ^ hn::TableLookupBytesOr0(load_table(kLowError), index),
                    high ^ hn::TableLookupBytesOr0(load_table(kHighError), index));
}

/// Unit 0 or 1 of a transposed vector of unsigned codes.
HWY_INLINE FloatPair decode_unsigned(Bytes codes, int unit) {
  static constexpr auto kWiden = [] {
    std::array<ByteTable, 4> tables{};
    for (int i = 0; i < 4; ++i) {
      tables[i] = table_of([i](int byte) { return byte % 4 == 0 ? i / 2 * 8 + byte / 2 + i % 2 : 0x80; });
    }
    return tables;
  }();
  const Bytes first = hn::TableLookupBytesOr0(codes, load_table(kWiden[2 * unit]));
  const Bytes second = hn::TableLookupBytesOr0(codes, load_table(kWiden[2 * unit + 1]));
  return {hn::ConvertTo(kFloats, hn::BitCast(kIntegers, first)),
          hn::ConvertTo(kFloats, hn::BitCast(kIntegers, second))};
}
