// Tokens by one group of rows, in two ways. With very few tokens, weights are multiplied as they are decoded. With
// more, a few steps of a tile are decoded once into a panel that stays in the L1 cache, and the tokens pass over it.

/// Of a slice of 16 columns, and of a K block.
template <class Arithmetic>
constexpr int kSliceWords = 8 * Arithmetic::kPairWords;
template <class Arithmetic>
constexpr int kBlockWords = 2 * kStepSlices * kSliceWords<Arithmetic>;

HWY_INLINE void store_sums(const GroupProduct& product, int token, int tile, const PerRow& sums) {
  Word* const first = product.sums + token * product.sums_pitch + tile * kTileRows;
  hn::StoreInterleaved2(as_words(sums.side[0]), as_words(sums.side[1]), kWords, first);
}

/// Adds the step that `decoder` has loaded to `totals`. A slice is summed on its own, so that its scale multiplies once
/// and not 16 times.
template <class Arithmetic, int Tokens, class Decoder>
HWY_NOINLINE void multiply_step(const Decoder& decoder, const Word* tokens, PerRow* totals) {
  constexpr int kChains = 2;  // four sums for a token hide the latency of adding to one
  FALCHION_UNROLL
  for (int slice = 0; slice < kStepSlices; ++slice) {
    PerRow sums[Tokens][kChains];
    FALCHION_UNROLL
    for (auto& chains : sums) clear(chains, kChains);
    FALCHION_ONCE_IN_CODE
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Word* const words = tokens + slice * kSliceWords<Arithmetic> + quarter * Arithmetic::kPairWords;
      FALCHION_UNROLL
      for (int side = 0; side < 2; ++side) {
        const auto [lower, upper] = decoder.decode(slice, quarter, side);
        FALCHION_UNROLL
        for (int i = 0; i < Arithmetic::kPairWords * Tokens; ++i) {
          const int word = i / Tokens;
          const Word* const token = words + i % Tokens * kBlockWords<Arithmetic> + word;
          Floats& first = sums[i % Tokens][0].side[side];
          first = Arithmetic::multiply_add(Arithmetic::word_of(lower, word), token[0], first);
          Floats& second = sums[i % Tokens][kChains - 1].side[side];
          second =
              Arithmetic::multiply_add(Arithmetic::word_of(upper, word), token[4 * Arithmetic::kPairWords], second);
        }
      }
    }
    const PerRow scale{decoder.scale(slice, 0), decoder.scale(slice, 1)};
    FALCHION_UNROLL
    for (int i = 0; i < Tokens * kChains; ++i) totals[i / kChains].add_product(sums[i / kChains][i % kChains], scale);
  }
}

/// A step of BF16 tokens, in FP32.
template <int Tokens>
HWY_INLINE void widen_step(const Word* pairs, Word (&floats)[Tokens][kBlockColumns]) {
  const hn::Rebind<uint16_t, decltype(kWords)> d;
  FALCHION_UNROLL
  for (int i = 0; i < Tokens * kStepColumns; i += kLanes) {
    const auto* const token = reinterpret_cast<const uint16_t*>(pairs + i / kStepColumns * kBlockColumns / 2);
    const Words wide = hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(d, token + i % kStepColumns)));
    hn::StoreU(wide, kWords, &floats[i / kStepColumns][i % kStepColumns]);
  }
}

template <class Engine, int Tokens, class Decoder>
HWY_INLINE void multiply_directly(const GroupProduct& product, Decoder& decoder) {
  // Tokens come as the engine wants them. BF16 arithmetic pays here only if it is fast and the decoder gives BF16.
  using Stored = Engine::Arithmetic;
  using Arithmetic = Either<Engine::kHasFastVectors && Decoder::kScaling != Scaling::kAlready, Stored, Fp32Arithmetic>;
  const int tiles = ceil_div(product.rows(), kTileRows);
  PerRow totals[kTiles][Tokens];
  for (auto& tile : totals) clear(tile, Tokens);
  // Memory is read in the order in which it lies, with as few streams as the layout allows.
  const int steps = product.steps();
  const int stretch = Decoder::kIsRowMajor ? steps : 1;
  for (int first = 0; first < steps; first += stretch) {
    for (int tile = 0; tile < tiles; ++tile) {
      for (int step = first; step < first + stretch; ++step) {
        const Word* tokens = product.tokens.block(step / 2) + step % 2 * kBlockWords<Stored> / 2;
        [[maybe_unused]] HWY_ALIGN Word floats[Tokens][kBlockColumns];
        if constexpr (!kSame<Arithmetic, Stored>) {
          widen_step(tokens, floats);
          tokens = floats[0];
        }
        decoder.load(tile, step);
        multiply_step<Arithmetic, Tokens>(decoder, tokens, totals[tile]);
      }
    }
  }
  for (int i = 0; i < tiles * Tokens; ++i) store_sums(product, i % Tokens, i / Tokens, totals[i / Tokens][i % Tokens]);
}

/// Some steps of a tile, as an engine wants them.
template <class Engine>
struct Panel {
  Words words[Engine::kPanelSteps * kStepSlices * kSliceWords<typename Engine::Arithmetic>][2];
  PerRow scale;  ///< of their sums
  int depth;     ///< in words
};

HWY_INLINE FloatPair times(auto pair, Floats scale) {
  return {widened(pair).first * scale, widened(pair).second * scale};
}

/// Appends the step that `decoder` has loaded.
template <class Engine, class Decoder>
HWY_NOINLINE void write_step(const Decoder& decoder, Panel<Engine>& panel) {
  using Arithmetic = Engine::Arithmetic;
  Words(*const step)[2] = panel.words + panel.depth;
  panel.depth += kStepSlices * kSliceWords<Arithmetic>;
  FALCHION_UNROLL
  for (int i = 0; i < 2 * kStepSlices; ++i) {
    const int slice = i / 2;
    const int side = i % 2;
    const Floats scale = decoder.scale(slice, side);
    if (slice == 0) panel.scale.side[side] = Decoder::kScaling == Scaling::kInSums ? scale : hn::Set(kFloats, 1);
    FALCHION_ONCE_IN_CODE
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto [lower, upper] = decoder.decode(slice, quarter, side);
      FALCHION_UNROLL
      for (int j = 0; j < 2 * Arithmetic::kPairWords; ++j) {
        const auto pair = j % 2 == 0 ? lower : upper;
        const int word = j / 2;
        step[(8 * slice + j % 2 * 4 + quarter) * Arithmetic::kPairWords + word][side] =
            Decoder::kScaling == Scaling::kExactly ? Arithmetic::word_of(times(pair, scale), word)
                                                   : Arithmetic::word_of(pair, word);
      }
    }
  }
}

/// An engine adds a panel's products with some tokens to their totals. This one does so in vector registers.
template <class ArithmeticType>
class VectorEngine {
 public:
  using Arithmetic = ArithmeticType;
  static constexpr int kPanelSteps = 2;
  static constexpr bool kHasFastVectors = true;

  /// In passes of nearly equal size, since one of few tokens would wait for its own sums.
  HWY_NOINLINE void multiply(const Panel<VectorEngine>& panel, TokenBlocks tokens, PerRow* totals) const {
    static constexpr auto kPasses = passes_of(std::make_integer_sequence<int, kMostTokens>());
    const int passes = ceil_div(tokens.count, kMostTokens);
    for (int pass = 0, first = 0; pass < passes; ++pass) {
      const int size = tokens.count / passes + int{pass < tokens.count % passes};
      kPasses[size - 1](panel, tokens.words + first * kBlockWords<Arithmetic>, totals + first);
      first += size;
    }
  }

 private:
  /// Two sums for each token, two vectors of weights and a token's word fill the registers.
  static constexpr int kMostTokens = HWY_TARGET == HWY_AVX2 ? 6 : 12;

  /// A token's sums do not depend on `Tokens`.
  template <int Tokens>
  static void pass_of(const Panel<VectorEngine>& panel, const Word* tokens, PerRow* totals) {
    PerRow sums[Tokens];
    clear(sums, Tokens);
    for (int k = 0; k < panel.depth; ++k) {
      const Words even = panel.words[k][0];
      const Words odd = panel.words[k][1];
      FALCHION_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Word word = tokens[token * kBlockWords<Arithmetic> + k];
        sums[token].side[0] = Arithmetic::multiply_add(even, word, sums[token].side[0]);
        sums[token].side[1] = Arithmetic::multiply_add(odd, word, sums[token].side[1]);
      }
    }
    FALCHION_UNROLL
    for (int token = 0; token < Tokens; ++token) totals[token].add_product(sums[token], panel.scale);
  }

  template <int... Sizes>
  static constexpr auto passes_of(std::integer_sequence<int, Sizes...> /*sizes*/) {
    return std::array{pass_of<Sizes + 1>...};
  }
};

template <class Engine, class Decoder>
HWY_INLINE void multiply_by_panels(const GroupProduct& product, Decoder& decoder) {
  constexpr int kSteps = Decoder::kScaling == Scaling::kInSums ? 2 : Engine::kPanelSteps;
  const int tiles = ceil_div(product.rows(), kTileRows);
  const int count = product.tokens.count;
  Matrix<PerRow> totals(tiles, count);
  clear(totals[0], tiles * count);
  const Engine engine;
  Panel<Engine> panel;
  for (int first = 0, steps = product.steps(); first < steps; first += kSteps) {
    for (int tile = 0; tile < tiles; ++tile) {
      panel.depth = 0;
      for (int step = first; step < lesser(first + kSteps, steps); ++step) {
        decoder.load(tile, step);
        write_step(decoder, panel);
      }
      engine.multiply(panel, {product.tokens.block(first / 2), product.tokens.block_pitch, count}, totals[tile]);
    }
  }
  for (int token = 0; token < count; ++token) {
    for (int tile = 0; tile < tiles; ++tile) store_sums(product, token, tile, totals[tile][token]);
  }
}

template <class Engine, class Decoder>
bool multiply_group(const GroupProduct& product) {
  Decoder decoder(product);
  if (!decoder.is_ordinary()) return false;
  const int few = product.as_many ? 0 : product.tokens.count;
  if (few == 1) {
    multiply_directly<Engine, 1>(product, decoder);
  } else if (few == kMostDirectTokens) {
    multiply_directly<Engine, kMostDirectTokens>(product, decoder);
  } else {
    multiply_by_panels<Engine>(product, decoder);
  }
  return decoder.is_ordinary();
}
