// Formats whose weights are widened to fp32. Every output is one chain of FMAs over the inputs.
#include "formats/format.h"

namespace {

// Adds the products of the inputs from `begin` to `end`. `adjust` is applied to each row of
// weights.
template <class Weight, int Height, class Adjust>
INLINE void add_products(PanelRow (&sums)[Height], Rows rows, int begin, int end,
                         const uint8_t* weights, Prefetch& ahead, Adjust adjust) {
  for (int i = begin; i < end; ++i, weights += kPanel * sizeof(Weight)) {
    ahead.step<kPanel * sizeof(Weight)>();
    add_row(sums, rows, i, adjust(decode_at<Weight>(weights)));
  }
}

// A panel is [input][column].
template <class Weight>
struct Floats : Tiled<Floats<Weight>> {
  using Tiled<Floats>::Tiled;
  // A tile's accumulators fill three quarters of the registers.
  static constexpr int kTileRows = kRegisters * 3 / 8, kTurn = 1;

  template <int Height>
  NOINLINE void tile(PanelRow* out, Rows rows, int number, Prefetch ahead) const {
    const uint8_t* panel = this->panels[number];
    PanelRow sums[Height] = {};
    add_products<Weight>(sums, rows, 0, this->depth, panel, ahead, [](PanelRow w) { return w; });
    UNROLL for (int r = 0; r < Height; ++r) out[r] = sums[r];
  }

  float weight(int number, int i, int column) const {
    const uint8_t* panel = this->panels[number];
    return decode_at<Weight>(panel + i * kPanel * sizeof(Weight))[column];
  }
};

// A panel is [group][a row of fp32 scales, and then a row of weights for each input].
struct ScaledFp8 : Tiled<ScaledFp8> {
  using Tiled::Tiled;
  static constexpr int kTileRows = kRegisters * 3 / 8 - 1, kTurn = 1;
  static constexpr int kHeader = kPanel * sizeof(float);

  void encode(uint8_t* out, const float* x) const override {
    gather(reinterpret_cast<float*>(out), x, 0, depth);
  }

  template <int Height>
  NOINLINE void tile(PanelRow* out, Rows rows, int number, Prefetch ahead) const {
    const uint8_t* panel = panels[number];
    PanelRow sums[Height] = {};
    const int used = order ? depth : inputs;
    for (int i = 0; i < used; i += group, panel += kHeader + group * kPanel) {
      const PanelRow scales = scales_at(panel);
      add_products<Fp8>(
          sums, rows, i, std::min(i + group, used), panel + kHeader, ahead,
          [&](PanelRow w) { return PanelRow{w.low * scales.low, w.high * scales.high}; });
    }
    UNROLL for (int r = 0; r < Height; ++r) out[r] = sums[r];
  }

  float weight(int number, int i, int column) const {
    const uint8_t* panel = panels[number];
    panel += i / group * (kHeader + group * kPanel);
    return decode_at<Fp8>(panel + kHeader + i % group * kPanel)[column] * scales_at(panel)[column];
  }

  INLINE static PanelRow scales_at(const uint8_t* header) {
    const PanelRow scales = decode_at<float>(header);
    return {scales.low * 256, scales.high * 256};
  }
};

const FormatName<Floats<float>> float32_format("float32");
const FormatName<Floats<Half>> float16_format("float16");
const FormatName<Floats<BFloat>> bfloat16_format("bfloat16");
const FormatName<ScaledFp8> fp8_format("fp8");

}  // namespace
