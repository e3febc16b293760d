// bf16 weights by activations rounded to bf16, where an instruction does two such products a lane.
#include "formats/codes.h"
#include "formats/format.h"

namespace {

#if defined(__AVX512VNNI__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define WITH_BF16 __attribute__((target("avx512bf16")))

bool has_bf16() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512bf16");
}

WITH_BF16 INLINE Shorts to_bfloats(Vec x) { return (Shorts)_mm512_cvtneps_pbh(x); }

// Adds the two products in each lane.
WITH_BF16 INLINE Vec dot_bfloats(Vec sums, Bits weights, Ints inputs) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define WITH_BF16

bool has_bf16() { return true; }

INLINE Shorts to_bfloats(Vec x) {
  return (Shorts)vreinterpret_u16_bf16(vcvt_bf16_f32((float32x4_t)x));
}

INLINE Vec dot_bfloats(Vec sums, Bits weights, Ints inputs) {
  return (Vec)vbfdotq_laneq_f32((float32x4_t)sums, vreinterpretq_bf16_u32((uint32x4_t)weights),
                                vreinterpretq_bf16_s32((int32x4_t)inputs), 0);
}
#endif

#if defined(WITH_BF16)
// A panel is [pair of inputs][column][2].
struct BFloatPairs : Tiled<BFloatPairs> {
  using Tiled::Tiled;
  static constexpr int kTileRows = 12, kTurn = 2, kTurnBytes = 4 * kPanel;

  WITH_BF16 void encode(uint8_t* out, const float* x) const override {
    for (int i = 0; i < inputs; i += kLanes) {
      const Shorts rounded = to_bfloats(load_some(x + i, inputs - i));
      std::memcpy(out + 2 * i, &rounded, sizeof rounded);
    }
  }

  template <int Height>
  WITH_BF16 NOINLINE void tile(PanelRow* out, Rows rows, int number, Prefetch ahead) const {
    const uint8_t* panel = panels[number];
    Vec low[Height] = {}, high[Height] = {};
    for (int i = 0; i < depth / 2; ++i, panel += kTurnBytes) {
      ahead.step<kTurnBytes>();
      const Bits lows = read_as<Bits>(panel), highs = read_as<Bits>(panel + sizeof(Vec));
      UNROLL for (int r = 0; r < Height; ++r) {
        const Ints pair = load_inputs(rows.row<int32_t>(r) + i);
        low[r] = dot_bfloats(low[r], lows, pair);
        high[r] = dot_bfloats(high[r], highs, pair);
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
  if (!has_bf16()) return false;
  FormatName<BFloatPairs>("bfloat16 pairs");
  return true;
}();
#endif

}  // namespace
