// Gates on a sublayer's result, alone or with a norm.
#include "op.h"
#include "ops/norm.h"
#include "vec_math.h"

namespace {

struct OutputGate : RowOp {
  using RowOp::RowOp;
  Matrix<float> x = args["x"];
  Matrix<const float> gate = args["gate"];

  void run_row(int row) const override {
    for_vectors(x.columns, [&](int i, int count) INLINED {
      const Vec gates = gate.columns == 1 ? splat(*gate[row]) : load_some(gate[row] + i, count);
      store_some(x[row] + i, count, times_sigmoid(load_some(x[row] + i, count), gates));
    });
  }
};

struct GatedNorm : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"], gate = args["gate"];
  const float* weight = args["weight"];
  int size = args["size"], gates_first = args["gates_first"], is_sigmoid = args["is_sigmoid"];
  float eps = args["eps"];

  void run_row(int row) const override {
    float* y = out[row];
    if (gates_first) apply_gate(y, x[row], gate[row]);
    for (int i = 0; i < out.columns; i += size) {
      normalize(y + i, (gates_first ? y : x[row]) + i, size, weight + i, nullptr, eps);
    }
    if (!gates_first) apply_gate(y, y, gate[row]);
  }

  void apply_gate(float* to, const float* from, const float* gates) const {
    for_vectors(out.columns, [&](int i, int count) INLINED {
      const Vec value = load_some(from + i, count), own = load_some(gates + i, count);
      store_some(to + i, count, times_sigmoid(is_sigmoid ? value : value * own, own));
    });
  }
};

const Registration output_gate_op("output_gate", make_op<OutputGate>);
const Registration gated_norm_op("gated_norm", make_op<GatedNorm>);

}  // namespace
