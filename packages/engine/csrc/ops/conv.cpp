// A short causal convolution over each channel. Its state is its last inputs, the oldest first.
#include "ops/scan.h"

namespace {

struct CausalConv : ScanOp<kGrain> {
  using ScanOp::ScanOp;
  Logged x = logged("x");
  Matrix<const float> weight = args["weight"], gate = args["gate"];  // the gate may be null
  const float* bias = args["bias"];                                  // likewise
  int has_silu = args["has_silu"];

  static constexpr int kMostUnrolled = 3;  // rows of state

  void step(const Tile& tile, const ScanToken& token, float*) const override {
    for (int i = 0; i < depth; ++i) tile.ahead.step();
    if (tile.width < kGrain || depth > kMostUnrolled)
      return convolve(tile, token, depth, tile.width);
    with_constant<kMostUnrolled>(depth,
                                 [&](auto rows) INLINED { convolve(tile, token, rows, kGrain); });
  }

  INLINE void convolve(const Tile& tile, const ScanToken& token, int rows, int width) const {
    const int first = tile.first, activates = has_silu;
    const Matrix<const float> taps{weight.data + first, rows + 1, width, weight.stride};
    const float *input = token.of(x, first, width), *offsets = bias ? bias + first : nullptr;
    float* y = token.row < 0 ? nullptr : token.of(out, first, width);
    const float* gates = y && gate.data ? token.of(gate, first, width) : nullptr;
    for_vectors(width, [&](int c, int count) INLINED {
      // From the newest input back, while each moves to the row before its own.
      Vec value = load_some(input + c, count), sum = value * load_some(taps[rows] + c, count);
      for (int i = rows - 1; i >= 0; --i) {
        float* at = tile.grains[i] + c;
        store(at, std::exchange(value, load(at)));
        sum = fma(value, load_some(taps[i] + c, count), sum);
      }
      if (!y) return;
      if (offsets) sum += load_some(offsets + c, count);
      if (activates) sum = silu(sum);
      store_some(y + c, count, gates ? sum * load_some(gates + c, count) : sum);
    });
  }
};

// The gate before a convolution.
struct GateInputs : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"], gate = args["gate"];

  void run_row(int row) const override {
    for (int i = 0; i < out.columns; ++i) out[row][i] = gate[row][i] * x[row][i];
  }
};

const Registration causal_conv_op("causal_conv", make_op<CausalConv>);
const Registration gate_inputs_op("gate_inputs", make_op<GateInputs>);

}  // namespace
