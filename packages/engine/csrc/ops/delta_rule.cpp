// The gated delta rule, with a decay for each head (Gated DeltaNet) or each key channel (KDA).
#include <cmath>

#include "ops/scan.h"

namespace {

// What the rule needs of a token, computed once for all of a head's tiles.
struct DeltaInputs : RowOp {
  using RowOp::RowOp;
  Matrix<float> queries = args["queries"], keys = args["keys"];
  Matrix<float> decays = args["decays"], strengths = args["strengths"];
  Matrix<const float> q = args["q"], k = args["k"], dt = args["dt"], beta = args["beta"];
  const float *rates = args["rates"], *dt_bias = args["dt_bias"];
  int key_size = args["key_size"];
  float eps = args["eps"];

  void run_row(int row) const override {
    for (int i = 0; i < k.columns; i += key_size) {
      set_length(queries[row] + i, q[row] + i, 1 / std::sqrt(float(key_size)));
      set_length(keys[row] + i, k[row] + i, 1);
    }
    for_vectors(beta.columns, [&](int i, int count) INLINED {
      store_some(strengths[row] + i, count, sigmoid(load_some(beta[row] + i, count)));
    });
    auto decay = [&](int i, int count, Vec rate) INLINED {
      const Vec step = softplus(load_some(dt[row] + i, count) + load_some(dt_bias + i, count));
      store_some(decays[row] + i, count, exp(rate * step));
    };
    if (dt.columns == beta.columns) {
      return for_vectors(dt.columns,
                         [&](int i, int count) { decay(i, count, load_some(rates + i, count)); });
    }
    for (int head = 0; head < beta.columns; ++head) {
      for_vectors(key_size,
                  [&](int i, int count) { decay(head * key_size + i, count, splat(rates[head])); });
    }
  }

  void set_length(float* to, const float* x, float length) const {
    Vec squares{};
    for_vectors(key_size, [&](int i, int count) INLINED {
      squares = fma(load_some(x + i, count), load_some(x + i, count), squares);
    });
    const float scale = length / std::sqrt(sum_lanes(squares) + eps);
    for_vectors(key_size, [&](int i, int count) INLINED {
      store_some(to + i, count, load_some(x + i, count) * scale);
    });
  }
};

struct DeltaRule : ScanOp<Strip::kWidth> {
  explicit DeltaRule(const Arguments& args) : ScanOp(args) { passes = 2; }
  Logged keys = logged("keys"), values = logged("values");
  Logged decays = logged("decays"), strengths = logged("strengths");
  Matrix<const float> queries = args["queries"];
  int heads_per_key = strengths.columns / int(args["key_heads"]);

  void step(const Tile& tile, const ScanToken& token, float* scratch) const override {
    const int shared = tile.head / heads_per_key * depth;
    const float* key = token.of(keys, shared, depth);
    const float* query = token.row < 0 ? key : token.of(queries, shared, depth);
    const Strip value = token.strip(values, tile);
    const float strength = *token.of(strengths, tile.head, 1);
    // The decayed state recalls `factor * weights @ S` for this key.
    auto correct = [&](const float* weights, float factor, auto decay) INLINED {
      const Strip recalled = recall(tile, weights);
      auto error = [&](int v) INLINED { return strength * (value[v] - factor * recalled[v]); };
      const Strip y = update_tile(tile, decay, key, Strip::of(error), query);
      if (token.row >= 0) y.put(token.of(out, tile.first, tile.width), tile.width);
    };
    if (decays.columns == strengths.columns) {
      const float decay = *token.of(decays, tile.head, 1);
      return correct(key, decay, [&](int) INLINED { return Strip::all(decay); });
    }
    const float* decay = token.of(decays, tile.head * depth, depth);
    for (int i = 0; i < tile.depth; ++i) scratch[i] = key[i] * decay[i];
    correct(scratch, 1, [&](int i) INLINED { return Strip::all(decay[i]); });
  }

  static INLINE Strip recall(const Tile& tile, const float* weights) {
    auto as_it_is = [](int) INLINED { return [](float* at, int) INLINED { return load(at); }; };
    return weighted_sum<8>(tile, weights, as_it_is);
  }
};

const Registration delta_inputs_op("delta_inputs", make_op<DeltaInputs>);
const Registration delta_rule_op("delta_rule", make_op<DeltaRule>);

}  // namespace
