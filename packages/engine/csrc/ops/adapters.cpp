// LoRA, with its own adapter for each row: x A in one op, and the product with B within the
// layer's.
#include "ops/linear.h"

namespace {

struct Adapters {
  const int32_t *token_slots, *adapters;
  Matrix<const int32_t> ranks;  // [adapter][part]; 0 where it leaves a part as it is
  int rank;                     // that there is room for

  explicit Adapters(const Arguments& args)
      : token_slots(args["token_slots"]),
        adapters(args["adapters"]),
        ranks(args["ranks"]),
        rank(args["rank"]) {}

  // -1 is the base model.
  int of(int row) const {
    const int slot = token_slots[row];
    return slot < 0 ? -1 : adapters[slot];
  }
};

template <class Weight>
struct Shrink : Op {
  using Op::Op;
  Matrix<float> out = args["out"];  // [row][part][rank]
  Matrix<const float> x = args["x"];
  Matrix<const Weight> a = args["a"];  // [adapter][part][rank][inputs, padded]
  Matrix<const float> scales = args["scales"];
  Adapters adapters{args};

  static constexpr int kOutputs = 8;  // at once; it divides the rank that there is room for
  int parts = scales.columns, stride = a.columns / (parts * adapters.rank);

  static int rows_per_task(int rows) { return rows > 32 ? 8 : 1; }
  int tasks(int rows) const override { return ceil_div(rows, rows_per_task(rows)) * parts; }

  void run(Task& task) const override {
    const int height = rows_per_task(task.rows);
    const int part = task.index % parts, begin = task.index / parts * height;
    for (int row = begin; row < std::min(begin + height, task.rows); ++row) {
      const int adapter = adapters.of(row);
      if (adapter < 0) continue;
      for (int j = 0; j < adapters.ranks[adapter][part]; j += kOutputs) {
        dot(row, adapter, part * adapters.rank + j, scales[adapter][part]);
      }
    }
  }

  INLINE void dot(int row, int adapter, int first, float scale) const {
    const Weight* weights = a[adapter] + int64_t(first) * stride;
    Vec sums[kOutputs] = {};
    for (int i = 0; i < x.columns; i += kLanes) {
      const Vec input = load_some(x[row] + i, x.columns - i);
      UNROLL for (int j = 0; j < kOutputs; ++j) {
        __builtin_prefetch(weights + kOutputs * (stride + i) + j * kLanes);
        sums[j] = fma(input, load(weights + j * stride + i), sums[j]);
      }
    }
    UNROLL for (int j = 0; j < kOutputs; ++j) out[row][first + j] = sum_lanes(sums[j]) * scale;
  }
};

// A row's chain of FMAs goes on over its adapter's rank. So the base model's rows keep their bits.
template <class Weight>
struct AdaptedLinear : Linear {
  using Linear::Linear;
  Matrix<const float> shrunk = args["shrunk"];
  Matrix<const Weight> b = args["b"];                  // [adapter][panel][rank][column]
  int second = args["second"], third = args["third"];  // where those parts begin
  Adapters adapters{args};

  int part_of(int panel, int half) const {
    const int column = panel * kPanel + half * kLanes;
    return is_gated ? half : (column >= second) + (column >= third);
  }

  void add_up(PanelRow* sums, Rows block, int begin, int panel) const override {
    const int rows = block.count;
    const int low = part_of(panel, 0), high = part_of(panel, 1);
    auto rank_of = [&](int adapter) {
      return adapter < 0 ? 0
                         : std::max(adapters.ranks[adapter][low], adapters.ranks[adapter][high]);
    };
    auto weights_of = [&](int adapter) { return b[adapter] + panel * adapters.rank * kPanel; };

    for (int r = 0, last = -1; r < rows; ++r) {
      const int adapter = adapters.of(begin + r);
      if (adapter == std::exchange(last, adapter)) continue;
      for (int j = 0; j < rank_of(adapter); ++j) {
        __builtin_prefetch(weights_of(adapter) + j * kPanel, 0, 2);
      }
    }
    format->multiply(sums, block, panel);
    for (int r = 0; r < rows; ++r) {
      const int adapter = adapters.of(begin + r);
      if (adapter < 0) continue;
      const float* inputs = shrunk[begin + r];
      const Weight* weights = weights_of(adapter);
      PanelRow sum = sums[r];
      const int ranks[] = {adapters.ranks[adapter][low], adapters.ranks[adapter][high]};
      const float *lows = inputs + low * adapters.rank, *highs = inputs + high * adapters.rank;
      const int both = std::min(ranks[0], ranks[1]);
      for (int j = 0; j < both; ++j) {
        const PanelRow w = decode(weights + j * kPanel);
        sum = {fma(splat(lows[j]), w.low, sum.low), fma(splat(highs[j]), w.high, sum.high)};
      }
      for (int j = both; j < ranks[0]; ++j) {
        sum.low = fma(splat(lows[j]), decode(weights + j * kPanel).low, sum.low);
      }
      for (int j = both; j < ranks[1]; ++j) {
        sum.high = fma(splat(highs[j]), decode(weights + j * kPanel).high, sum.high);
      }
      sums[r] = sum;
    }
  }
};

const Registration shrink_op("shrink", [](const Arguments& args) {
  return make_op_for<Shrink, float, Half, BFloat>(args, "a");
});
const Registration adapted_linear_op("adapted_linear", [](const Arguments& args) {
  return make_op_for<AdaptedLinear, float, Half, BFloat>(args, "b");
});

}  // namespace
