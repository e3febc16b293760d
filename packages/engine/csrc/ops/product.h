// Multiplying a block of rows by one panel of weights: what linear layers and experts share.
#pragma once

#include "op.h"
#include "ops/panels.h"
#include "vec_math.h"

// A block of rows stays in the second-level cache while the panels pass by.
constexpr int kBlockRows = 96;

enum Activation { kNone, kGeluTanh, kGatedSilu, kSilu, kGatedGelu, kGelu };  // as in contract.py

// Every output is one chain of FMAs over the inputs, whichever tile it falls in.
template <class Weight>
struct Product : Op {
  using Op::Op;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"];
  Matrix<const Weight> panels = args["weight"];  // of `count` matrices, one after the other
  const float* bias = args["bias"];              // in the panels' order of columns; may be null
  int activation = args["activation"], count = args["count"];
  int inputs = args["inputs"], outputs = args["outputs"];

  int width = panels.rows / count;
  // Such a panel holds a vector of gates and its vector of values.
  bool is_gated = activation == kGatedSilu || activation == kGatedGelu;

  // A tile's accumulators fill three quarters of the registers.
  static constexpr int kTileRows = kRegisters * 3 / 8;
  static constexpr int kRowBytes = kPanel * sizeof(Weight);
  static constexpr int kStreamAhead = 2048;

  size_t scratch_size() const override { return kBlockRows * kPanel; }
  bool revocable() const override { return true; }

  INLINE void multiply(PanelRow* sums, const float* first_row, int rows, int panel) const {
    const int tiles = ceil_div(rows, kTileRows);
    // A lone tile is bound by memory, and prefetches just ahead of itself. Several share the
    // prefetching of the next panel, so that memory is busy during all of them.
    auto ahead = reinterpret_cast<const char*>(panels[panel]);
    ahead += tiles == 1 ? kStreamAhead : inputs * kRowBytes;
    int pace = ceil_div(kRowBytes, tiles);
    for (int i = 0; i < tiles; ++i, ahead += pace * inputs) {
      int first = rows * i / tiles, height = rows * (i + 1) / tiles - first;
      with_constant<kTileRows>(height, [&](auto n) {
        tile<decltype(n)::value>(sums + first, first_row + first * x.stride, panel, ahead, pace);
      });
    }
  }

  template <int Rows>
  __attribute__((noinline)) void tile(PanelRow* sums, const float* column, int panel,
                                      const char* ahead, int64_t pace) const {
    Vec low[Rows] = {}, high[Rows] = {};
    const Weight* weights = panels[panel];
    const int64_t stride = x.stride;
    for (const float* end = column + inputs; column < end; ++column) {
      for (int line = 0; line < kRowBytes; line += kCacheLine) __builtin_prefetch(ahead + line);
      PanelRow w = decode(weights);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec input = splat(column[r * stride]);
        low[r] = fma(input, w.low, low[r]);
        high[r] = fma(input, w.high, high[r]);
      }
      weights += kPanel;
      ahead += pace;
    }
    UNROLL for (int r = 0; r < Rows; ++r) sums[r] = {low[r], high[r]};
  }

  // `row` is the first's outputs of this matrix, and `panel` is counted within the matrix.
  void finish(const PanelRow* sums, float* row, int rows, int panel) const {
    auto put = [&](int column, Vec value) { store_some(row + column, outputs - column, value); };
    for (int r = 0; r < rows; ++r, row += out.stride) {
      auto [low, high] = sums[r];
      if (bias) {
        low += load(bias + panel * kPanel);
        high += load(bias + panel * kPanel + kLanes);
      }
      if (is_gated) {
        put(panel * kLanes, activate(low) * high);
      } else {
        put(panel * kPanel, activate(low));
        put(panel * kPanel + kLanes, activate(high));
      }
    }
  }

  INLINE Vec activate(Vec sum) const {
    if (activation == kNone) return sum;
    if (activation == kGelu) return gelu(sum);
    return activation == kSilu || activation == kGatedSilu ? silu(sum) : gelu_tanh(sum);
  }
};
