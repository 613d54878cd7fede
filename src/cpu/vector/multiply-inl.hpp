// Tokens by one group of rows, in two ways. With very few tokens, weights are multiplied as they are decoded. With
// more, each K block of a tile is decoded once into a panel that stays in the L1 cache, and the tokens pass over it.

/// Two sums for each token, two vectors of weights and a token's word fill the registers.
constexpr int kMostTokens = HWY_TARGET == HWY_AVX2 ? 6 : 12;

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
  constexpr int kChains = Tokens == 1 ? 2 : 1;  // four sums in all hide the latency of adding to one
  FALCHION_UNROLL
  for (int slice = 0; slice < kStepSlices; ++slice) {
    PerRow sums[Tokens][kChains] = {};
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

template <class Arithmetic, int Tokens, class Decoder>
HWY_INLINE void multiply_directly(const GroupProduct& product, Decoder& decoder) {
  const int tiles = ceil_div(product.rows(), kTileRows);
  PerRow totals[kTiles][Tokens] = {};
  for (int step = 0, steps = product.steps(); step < steps; ++step) {
    const Word* const tokens = product.tokens.block(step / 2) + step % 2 * kBlockWords<Arithmetic> / 2;
    for (int tile = 0; tile < tiles; ++tile) {
      decoder.load(tile, step);
      multiply_step<Arithmetic, Tokens>(decoder, tokens, totals[tile]);
    }
  }
  for (int i = 0; i < tiles * Tokens; ++i) store_sums(product, i % Tokens, i / Tokens, totals[i / Tokens][i % Tokens]);
}

/// A K block of a tile, as the operands of multiply_add().
template <class Arithmetic>
struct Panel {
  Words words[kBlockWords<Arithmetic>][2];
  PerRow scale;  ///< of the block's sums
  int depth;     ///< in words
};

HWY_INLINE FloatPair times(auto pair, Floats scale) {
  return {widened(pair).first * scale, widened(pair).second * scale};
}

/// Appends the step that `decoder` has loaded.
template <class Arithmetic, class Decoder>
HWY_NOINLINE void write_step(const Decoder& decoder, Panel<Arithmetic>& panel) {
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

/// Adds a K block's products to `totals`. A token's sums do not depend on `Tokens`.
template <class Arithmetic, int Tokens>
HWY_NOINLINE void multiply_panel(const Panel<Arithmetic>& panel, const Word* tokens, PerRow* totals) {
  PerRow sums[Tokens];
  FALCHION_UNROLL
  for (int token = 0; token < Tokens; ++token) sums[token] = PerRow::all(0);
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

/// In passes of nearly equal size, since one of few tokens would wait for its own sums.
template <class Arithmetic, int... Sizes>
HWY_NOINLINE void multiply_panel_in_passes(const Panel<Arithmetic>& panel, const Word* tokens, int count,
                                           PerRow* totals, std::integer_sequence<int, Sizes...> /*sizes*/) {
  static constexpr std::array kBySize = {multiply_panel<Arithmetic, Sizes + 1>...};
  const int passes = ceil_div(count, kMostTokens);
  for (int pass = 0, first = 0; pass < passes; ++pass) {
    const int size = count / passes + int{pass < count % passes};
    kBySize[size - 1](panel, tokens + first * kBlockWords<Arithmetic>, totals + first);
    first += size;
  }
}

template <class Arithmetic, class Decoder>
HWY_INLINE void multiply_by_panels(const GroupProduct& product, Decoder& decoder) {
  const int tiles = ceil_div(product.rows(), kTileRows);
  const int count = product.tokens.count;
  const auto totals = std::make_unique_for_overwrite<PerRow[]>(tiles * count);
  std::memset(static_cast<void*>(totals.get()), 0, tiles * count * sizeof(PerRow));
  Panel<Arithmetic> panel;
  for (int step = 0, steps = product.steps(); step < steps; step += 2) {
    for (int tile = 0; tile < tiles; ++tile) {
      panel.depth = 0;
      for (int i = step; i < lesser(step + 2, steps); ++i) {
        decoder.load(tile, i);
        write_step(decoder, panel);
      }
      multiply_panel_in_passes(panel, product.tokens.block(step / 2), count, &totals[tile * count],
                               std::make_integer_sequence<int, kMostTokens>());
    }
  }
  for (int tile = 0; tile < tiles; ++tile) {
    for (int token = 0; token < count; ++token) store_sums(product, token, tile, totals[tile * count + token]);
  }
}

template <class Arithmetic, class Decoder>
bool multiply_group(const GroupProduct& product) {
  Decoder decoder(product);
  if (!decoder.is_ordinary()) return false;
  const int few = product.batch_invariant ? 0 : product.tokens.count;
  if (few == 1) {
    multiply_directly<Arithmetic, 1>(product, decoder);
  } else if (few == 2) {
    multiply_directly<Arithmetic, 2>(product, decoder);
  } else {
    multiply_by_panels<Arithmetic>(product, decoder);
  }
  return decoder.is_ordinary();
}
