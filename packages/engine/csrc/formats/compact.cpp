// bf16 weights in 12 bits each, with no loss. Every sum has the very bits of the plain format's.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a matrix's lie in
// one run of eight for each sign. So four bits stand for that byte, and a list has the exceptions.
#include "formats/format.h"

#if defined(__AVX2__)
namespace {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));

// The operations used with it work within each 16 bytes.
#if defined(__AVX512F__)
#define BYTEWISE(name, a, b) (Bytes) _mm512_##name##_epi8((__m512i)(a), (__m512i)(b))
#else
#define BYTEWISE(name, a, b) (Bytes) _mm256_##name##_epi8((__m256i)(a), (__m256i)(b))
#endif

// A panel is [four inputs][two vectors of low bytes, and one with the codes for both].
struct Compact : Tiled<Compact> {
  static constexpr int kTileRows = kRegisters * 3 / 8 - 1, kTurn = 4, kStretch = 192;
  static constexpr int kWeights = kTurn * kPanel, kTurnBytes = 3 * sizeof(Bytes);

  const int32_t* patches;       // by panel and place: 256 times the place, plus the high byte
  const int32_t* patch_starts;  // of each panel
  Bytes table, places;

  explicit Compact(const Arguments& args)
      : Tiled(args), patches(args["patches"]), patch_starts(args["patch_starts"]) {
    const int least = args["least"];
    for (int i = 0; i < int{sizeof table}; ++i) {
      table[i] = (least + ((i - least) & 7)) | (i & 8) << 4;
      places[i] = i;
    }
  }

  // For many rows, weights are unpacked only once, a stretch at a time.
  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    if (rows.count <= kTileRows) return Tiled::multiply(sums, rows, panel);
    std::fill_n(sums, rows.count, PanelRow{});
    const int32_t* patch = first_patch(panel);
    const int tiles = ceil_div(rows.count, kTileRows + 1);
    for (int begin = 0; begin < depth; begin += kStretch) {
      Bytes plain[kStretch];
      const int end = std::min(begin + kStretch, depth);
      for (int i = begin; i < end; i += kTurn) {
        unpack(panel, i, patch, [&](int input, Bytes weights) { plain[input - begin] = weights; });
      }
      const int share = (end - begin) / kTurn * kTurnBytes / tiles;
      Prefetch ahead{panels[panel + 1] + begin / kTurn * kTurnBytes, share / (end - begin) + 1};
      for_tiles<kTileRows + 1>(rows.count, [&](int first, auto height) {
        go_on<height()>(sums + first, rows.from(first), begin, end, plain, ahead);
        ahead.at += share;
      });
    }
  }

  template <int Height>
  NOINLINE static void go_on(PanelRow* out, Rows rows, int begin, int end, const Bytes* plain,
                             Prefetch ahead) {
    PanelRow sums[Height];
    UNROLL for (int r = 0; r < Height; ++r) sums[r] = {out[r].low, out[r].high};
    for (int i = begin; i < end; ++i) {
      ahead.step<1>();
      add(sums, rows, i, *plain++);
    }
    UNROLL for (int r = 0; r < Height; ++r) out[r] = {sums[r].low, sums[r].high};
  }

  template <int Height>
  NOINLINE void tile(PanelRow* out, Rows rows, int panel, Prefetch ahead) const {
    PanelRow sums[Height] = {};
    const int32_t* patch = first_patch(panel);
    for (int i = 0; i < depth; i += kTurn) {
      ahead.step<round_up(kTurnBytes, kCacheLine)>();
      unpack(panel, i, patch,
             [&](int input, Bytes weights) INLINED { add(sums, rows, input, weights); });
    }
    UNROLL for (int r = 0; r < Height; ++r) out[r] = sums[r];
  }

  INLINE const int32_t* first_patch(int panel) const {
    __builtin_prefetch(patches + patch_starts[panel + 1] + kCacheLine / sizeof *patches);
    return patches + patch_starts[panel];
  }

  // Gives `use` the rows of the plain format for one turn's inputs.
  template <class Use>
  INLINE void unpack(int panel, int i, const int32_t*& patch, Use use) const {
    const uint8_t* turn = panels[panel] + i * (kTurnBytes / kTurn);
    UNROLL for (int half = 0; half < 2; ++half, i += 2) {
      const Bytes lows = read_as<Bytes>(turn + half * sizeof(Bytes));
      Bytes highs = high_bytes(turn, half);
      // Each panel's list ends with a place beyond all of its weights.
      for (; __builtin_expect(*patch < (i + 2) * kPanel * 256, 0); ++patch) {
        const uint8_t place = (*patch >> 8) % sizeof(Bytes);
        highs = places == place ? Bytes{} + uint8_t(*patch) : highs;
      }
      use(i, BYTEWISE(unpacklo, lows, highs));
      use(i + 1, BYTEWISE(unpackhi, lows, highs));
    }
  }

  INLINE Bytes high_bytes(const uint8_t* turn, int half) const {
    return BYTEWISE(shuffle, table,
                    read_as<Bits>(turn + 2 * sizeof(Bytes)) >> 4 * half & 0x0f0f0f0f);
  }

  template <int Height>
  INLINE static void add(PanelRow (&sums)[Height], Rows rows, int i, Bytes weights) {
    add_row(sums, rows, i, decode(reinterpret_cast<const BFloat*>(&weights)));
  }

  float weight(int panel, int i, int column) const {
    const int word = column % kLanes * 2 + column / kLanes;
    const int byte = word / 8 * 16 + i % 2 * 8 + word % 8, place = i / 2 * sizeof(Bytes) + byte;
    const uint8_t* turn = panels[panel] + i / kTurn * kTurnBytes;
    const int32_t* patch = std::lower_bound(patches + patch_starts[panel],
                                            patches + patch_starts[panel + 1], place << 8);
    const uint8_t high = *patch >> 8 == place ? *patch : high_bytes(turn, i / 2 % 2)[byte];
    const uint32_t bits = uint32_t{high} << 24 | turn[place % kWeights] << 16;
    return read_as<float>(&bits);
  }
};

const FormatName<Compact> compact_format("compact bfloat16");

}  // namespace
#endif
