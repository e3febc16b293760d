// Matrix multiplication by packed weights, with the bias and the activation fused in.
#include "op.h"
#include "ops/panels.h"
#include "vec_math.h"

namespace {

enum Activation { kNone, kGelu, kGatedSilu, kSilu };  // as `Activation` in contract.py

// Every output is one chain of FMAs over the inputs, whichever tile it falls in.
template <class Weight>
struct Linear : Op {
  using Op::Op;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"];
  Matrix<const Weight> panels = args["panels"];
  const float* bias = args["bias"];  // in the panels' order of columns; may be null
  int activation = args["activation"];

  // A tile's accumulators fill three quarters of the registers.
  static constexpr int kTileRows = kRegisters * 3 / 8;
  // A block of rows stays in the second-level cache while the panels pass by.
  static constexpr int kBlockRows = 96;
  static constexpr int kRowBytes = kPanel * sizeof(Weight);
  static constexpr int kStreamAhead = 2048;

  int tasks(int rows) const override { return ceil_div(rows, kBlockRows) * panels.rows; }

  size_t scratch_size() const override { return kBlockRows * kPanel; }
  bool revocable() const override { return true; }

  void run(Task& task) const override {
    const int rows = task.rows, panel = task.index % panels.rows, block = task.index / panels.rows;
    const int blocks = ceil_div(rows, kBlockRows);
    const int begin = rows * block / blocks, count = rows * (block + 1) / blocks - begin;
    const int tiles = ceil_div(count, kTileRows);
    PanelRow* sums = reinterpret_cast<PanelRow*>(task.scratch);

    // A lone tile is bound by memory, and prefetches just ahead of itself. Several share the
    // prefetching of the next panel, so that memory is busy during all of them.
    auto ahead = reinterpret_cast<const char*>(panels[panel]);
    ahead += tiles == 1 ? kStreamAhead : x.columns * kRowBytes;
    int pace = ceil_div(kRowBytes, tiles);
    for (int i = 0; i < tiles; ++i, ahead += pace * x.columns) {
      int first = count * i / tiles, height = count * (i + 1) / tiles - first;
      with_constant<kTileRows>(height, [&](auto n) {
        tile<decltype(n)::value>(sums + first, begin + first, panel, ahead, pace);
      });
    }
    if (task.commit()) finish(sums, begin, count, panel);
  }

  template <int Rows>
  __attribute__((noinline)) void tile(PanelRow* sums, int row, int panel, const char* ahead,
                                      int64_t pace) const {
    Vec low[Rows] = {}, high[Rows] = {};
    const Weight* weights = panels[panel];
    const float* inputs = x[row];
    const int64_t stride = x.stride;
    for (const float* end = inputs + x.columns; inputs < end; ++inputs) {
      for (int line = 0; line < kRowBytes; line += kCacheLine) __builtin_prefetch(ahead + line);
      PanelRow w = decode(weights);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec input = splat(inputs[r * stride]);
        low[r] = fma(input, w.low, low[r]);
        high[r] = fma(input, w.high, high[r]);
      }
      weights += kPanel;
      ahead += pace;
    }
    UNROLL for (int r = 0; r < Rows; ++r) sums[r] = {low[r], high[r]};
  }

  void finish(const PanelRow* sums, int row, int rows, int panel) const {
    for (int r = 0; r < rows; ++r) {
      auto [low, high] = sums[r];
      if (bias) {
        low += load(bias + panel * kPanel);
        high += load(bias + panel * kPanel + kLanes);
      }
      if (activation == kGatedSilu) {  // the panel holds a vector of gates and its vector of values
        put(row + r, panel * kLanes, silu(low) * high);
      } else {
        put(row + r, panel * kPanel, activate(low));
        put(row + r, panel * kPanel + kLanes, activate(high));
      }
    }
  }

  INLINE Vec activate(Vec sum) const {
    return activation == kGelu ? gelu_tanh(sum) : activation == kSilu ? silu(sum) : sum;
  }

  INLINE void put(int row, int column, Vec value) const {
    store_some(out[row] + column, out.columns - column, value);
  }
};

const Registration linear_op("linear", [](const Arguments& args) {
  return make_op_for<Linear, float, Half, BFloat>(args, "panels");
});

}  // namespace
