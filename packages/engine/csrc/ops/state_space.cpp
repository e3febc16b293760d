// The selective state spaces of Mamba and Mamba-2.
#include "ops/scan.h"

namespace {

struct SelectiveScan : ScanOp<Strip::kWidth> {
  using ScanOp::ScanOp;
  Logged x = logged("x"), dt = logged("dt"), b = logged("b");
  Matrix<const float> c = args["c"], gate = args["gate"], rates = args["rates"];
  const float *dt_bias = args["dt_bias"], *skip = args["skip"];

  void step(const Tile& tile, const ScanToken& token, float*) const override {
    const int first = tile.first, width = tile.width;
    const Strip input = token.strip(x, tile), raw = token.strip(dt, tile);
    const Strip bias = Strip::from(dt_bias + first, width);
    const Strip steps = Strip::of([&](int v) INLINED { return softplus(raw[v] + bias[v]); });
    const Strip value = Strip::of([&](int v) INLINED { return steps[v] * input[v]; });
    const float *key = token.of(b, 0, depth), *query = token.row < 0 ? key : token.of(c, 0, depth);
    // Nearly all of the work is the decays, and a power of 2 is the cheaper one.
    const Strip binary = Strip::of([&](int v) INLINED { return steps[v] * 1.44269504f; });
    auto update = [&](int columns) INLINED {
      const Matrix<const float> own{rates.data + first, depth, columns, rates.stride};
      auto decay = [&](int i) INLINED {
        const Strip rate = Strip::from(own[i], columns);
        return Strip::of([&](int v) INLINED { return fine_exp2(binary[v] * rate[v]); });
      };
      return update_tile(tile, decay, key, value, query);
    };
    const Strip y = width == Strip::kWidth ? update(Strip::kWidth) : update(width);
    if (token.row < 0) return;
    const Strip skips = Strip::from(skip + first, width), gates = token.strip(gate, tile);
    auto result = [&](int v) INLINED { return fma(skips[v], input[v], y[v]) * silu(gates[v]); };
    Strip::of(result).put(token.of(out, first, width), width);
  }
};

// What Mamba-2's update needs of a token: each head's decay, and its input times its time step.
struct SsdInputs : RowOp {
  using RowOp::RowOp;
  Matrix<float> values = args["values"], decays = args["decays"];
  Matrix<const float> x = args["x"], dt = args["dt"];
  const float *rates = args["rates"], *dt_bias = args["dt_bias"];
  int head_size = args["head_size"];
  float least_dt = args["least_dt"], most_dt = args["most_dt"];

  void run_row(int row) const override {
    for_vectors(dt.columns, [&](int head, int count) INLINED {
      Vec steps = softplus(load_some(dt[row] + head, count) + load_some(dt_bias + head, count));
      steps = min(splat(most_dt), max(splat(least_dt), steps));
      store_some(decays[row] + head, count, exp(steps * load_some(rates + head, count)));
      for (int h = 0; h < count; ++h) {
        const float *from = x[row] + (head + h) * head_size, step = steps[h];
        float* to = values[row] + (head + h) * head_size;
        for_vectors(head_size, [&](int i, int n) INLINED {
          store_some(to + i, n, step * load_some(from + i, n));
        });
      }
    });
  }
};

struct SsdScan : ScanOp<Strip::kWidth> {
  using ScanOp::ScanOp;
  Logged values = logged("values"), decays = logged("decays"), b = logged("b");
  Matrix<const float> x = args["x"], c = args["c"];
  const float* skip = args["skip"];
  int heads_per_group = decays.columns / int(args["groups"]);

  void step(const Tile& tile, const ScanToken& token, float*) const override {
    const int shared = tile.head / heads_per_group * depth;
    const float* key = token.of(b, shared, depth);
    const float* query = token.row < 0 ? key : token.of(c, shared, depth);
    const float factor = *token.of(decays, tile.head, 1);
    auto decay = [&](int) INLINED { return Strip::all(factor); };
    const Strip y = update_tile(tile, decay, key, token.strip(values, tile), query);
    if (token.row < 0) return;
    const Strip input = token.strip(x, tile);
    auto result = [&](int v) INLINED { return fma(splat(skip[tile.head]), input[v], y[v]); };
    Strip::of(result).put(token.of(out, tile.first, tile.width), tile.width);
  }
};

const Registration selective_scan_op("selective_scan", make_op<SelectiveScan>);
const Registration ssd_inputs_op("ssd_inputs", make_op<SsdInputs>);
const Registration ssd_scan_op("ssd_scan", make_op<SsdScan>);

}  // namespace
