// Panels by tokens on Intel's AMX, which multiplies 16 tokens by 32 columns by 16 rows in one instruction. A panel of
// BF16 pairs already has the layout that it wants. Highway has no such operation, so these are the compiler's
// intrinsics.

#define FALCHION_AMX __attribute__((target(HWY_TARGET_STR ",amx-tile,amx-bf16")))

/// Linux saves AMX's registers only for a process that has asked.
bool may_use_amx() {
  static const bool allowed = [] {
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
    constexpr int kTileData = 18;
    return __builtin_cpu_supports("amx-bf16") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return allowed;
}

/// Holds AMX's eight registers for as long as it lives, each as 16 rows of 64 bytes.
class AmxEngine {
 public:
  using Arithmetic = Bf16Arithmetic;
  static constexpr int kPanelSteps = 4;
  static constexpr bool kHasFastVectors = false;  ///< Intel's BF16 dot product is slower than two FMAs

  FALCHION_AMX AmxEngine() {
    struct alignas(64) Config {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    _tile_loadconfig(&kConfig);
  }
  FALCHION_AMX ~AmxEngine() { _tile_release(); }
  AmxEngine(const AmxEngine&) = delete;
  AmxEngine& operator=(const AmxEngine&) = delete;

  FALCHION_AMX HWY_NOINLINE void multiply(const Panel<AmxEngine>& panel, TokenBlocks tokens, PerRow* totals) const {
    std::atomic_signal_fence(std::memory_order_seq_cst);  // GCC does not know that a tile's load reads memory
    // A pass's sums are added in once the next pass is under way, so that neither unit waits for the other.
    PerRow sums[kPassTokens];
    int waiting = 0;
    const auto add_waiting = [&](int end) HWY_ATTR {
      for (int i = 0; i < waiting; ++i) totals[end - waiting + i].add_product(sums[i], panel.scale);
    };
    for (int first = 0; first < tokens.count; first += waiting) {
      const int size = lesser(tokens.count - first, kPassTokens);
      start_pass(panel, tokens, first, size > kTileTokens);
      add_waiting(first);
      _tile_stored(0, &sums[0].side[0], sizeof(PerRow));
      _tile_stored(1, &sums[0].side[1], sizeof(PerRow));
      if (size > kTileTokens) {
        _tile_stored(2, &sums[kTileTokens].side[0], sizeof(PerRow));
        _tile_stored(3, &sums[kTileTokens].side[1], sizeof(PerRow));
      }
      waiting = size;
    }
    add_waiting(tokens.count);
  }

 private:
  static constexpr int kTileTokens = 16;
  static constexpr int kPassTokens = 2 * kTileTokens;
  static constexpr int kTileWords = 16;
  static_assert(kTileTokens - 1 <= TokenBlocks::kOverrun);

  /// Registers 0 to 3 get the sums of two sides for one or two tiles of tokens. 4 and 5 hold tokens, 6 and 7 weights.
  FALCHION_AMX static HWY_INLINE void start_pass(const Panel<AmxEngine>& panel, TokenBlocks tokens, int first,
                                                 bool two_tiles) {
    constexpr int kWords = kBlockWords<Arithmetic>;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int k = 0; k < panel.depth; k += kTileWords) {
      const int block = k / kWords;
      const Word* const words = tokens.block(block) + first * kWords + k % kWords;
      if (two_tiles) {
        // The tokens lie in the L2 cache, and a tile cannot load while it is in use. So the next block's, or the next
        // pass's, are fetched meanwhile.
        const bool is_last = (block + 1) * kWords >= panel.depth;
        const Word* const next =
            is_last ? tokens.block(0) + (first + kPassTokens) * kWords : tokens.block(block + 1) + first * kWords;
        FALCHION_UNROLL
        for (int i = 0; i < kPassTokens; ++i) hwy::Prefetch(next + k % kWords * kPassTokens + i * kTileWords);
      }
      _tile_loadd(4, words, kWords * sizeof(Word));
      _tile_loadd(6, &panel.words[k][0], sizeof(panel.words[k]));
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, &panel.words[k][1], sizeof(panel.words[k]));
      _tile_dpbf16ps(1, 4, 7);
      if (!two_tiles) continue;
      _tile_loadd(5, words + kTileTokens * kWords, kWords * sizeof(Word));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
};
