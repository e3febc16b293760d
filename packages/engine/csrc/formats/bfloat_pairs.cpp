// bf16 weights by activations rounded to bf16, where an instruction does two such products a lane.
#include "formats/format.h"

#if defined(__AVX512VNNI__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define WITH_BF16 __attribute__((target("avx512bf16")))

namespace {

// A panel is [pair of inputs][column][2].
struct BFloatPairs : Tiled<BFloatPairs> {
  using Tiled::Tiled;
  static constexpr int kTileRows = 12, kTurn = 2, kTurnBytes = 4 * kPanel;

  WITH_BF16 void encode(uint8_t* out, const float* x) const override {
    for (int i = 0; i < inputs; i += kLanes) {
      const auto rounded = _mm512_cvtneps_pbh(load_some(x + i, inputs - i));
      std::memcpy(out + 2 * i, &rounded, sizeof rounded);
    }
  }

  template <int Height>
  WITH_BF16 NOINLINE void tile(PanelRow* out, Rows rows, int number, Prefetch ahead) const {
    const uint8_t* panel = panels[number];
    Vec low[Height] = {}, high[Height] = {};
    for (int i = 0; i < depth / 2; ++i, panel += kTurnBytes) {
      ahead.step<kTurnBytes>();
      const auto lows = read_as<__m512bh>(panel), highs = read_as<__m512bh>(panel + sizeof(Vec));
      UNROLL for (int r = 0; r < Height; ++r) {
        const auto pair = (__m512bh)(Ints{} + read_as<int32_t>(rows.row<int32_t>(r) + i));
        low[r] = _mm512_dpbf16_ps(low[r], lows, pair);
        high[r] = _mm512_dpbf16_ps(high[r], highs, pair);
      }
    }
    UNROLL for (int r = 0; r < Height; ++r) out[r] = {low[r], high[r]};
  }

  float weight(int number, int i, int column) const {
    const uint8_t* panel = panels[number];
    const uint32_t bits =
        read_as<uint16_t>(panel + i / 2 * kTurnBytes + 4 * column + i % 2 * 2) * 65536u;
    return read_as<float>(&bits);
  }
};

const bool is_known = [] {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx512bf16")) return false;
  FormatName<BFloatPairs>("bfloat16 pairs");
  return true;
}();

}  // namespace
#endif
