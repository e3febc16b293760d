// A short causal convolution over each channel. Its state is its last inputs, the oldest first.
#include "ops/scan.h"

namespace {

struct CausalConv : ScanOp<kGrain> {
  using ScanOp::ScanOp;
  Logged x = logged("x");
  Matrix<const float> weight = args["weight"], gate = args["gate"];  // the gate may be null
  const float* bias = args["bias"];                                  // likewise
  int has_silu = args["has_silu"];

  void step(const Tile& tile, const ScanToken& token, float*) const override {
    const int first = tile.first, width = tile.width;
    const float* input = token.of(x, first, width);
    if (token.row >= 0) convolve(tile, token, input);
    for (int i = 1; i < depth; ++i) std::copy_n(tile.row(i), kGrain, tile.row(i - 1));
    std::copy_n(input, width, tile.row(depth - 1));
  }

  void convolve(const Tile& tile, const ScanToken& token, const float* input) const {
    const int first = tile.first, width = tile.width;
    const Matrix<const float> taps{weight.data + first, depth + 1, width, weight.stride};
    const float* gates = gate.data ? token.of(gate, first, width) : nullptr;
    float* y = token.of(out, first, width);
    for_vectors(width, [&](int c, int count) INLINED {
      Vec sum = bias ? load_some(bias + first + c, count) : Vec{};
      for (int i = 0; i + 1 < taps.rows; ++i) {
        sum = fma(load(tile.grains[i] + c), load_some(taps[i] + c, count), sum);
      }
      sum = fma(load_some(input + c, count), load_some(taps[taps.rows - 1] + c, count), sum);
      if (has_silu) sum = silu(sum);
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
