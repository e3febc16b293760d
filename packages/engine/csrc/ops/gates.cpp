// Gates on a sublayer's result, alone or with a norm; and the soft cap of logits.
#include "op.h"
#include "ops/norm.h"
#include "vec_math.h"

namespace {

struct OutputGate : RowOp {
  using RowOp::RowOp;
  Matrix<float> x = args["x"];
  Matrix<const float> gate = args["gate"];
  int is_softplus = args["is_softplus"];

  int each = x.columns / gate.columns;  // columns that a gate serves

  void run_row(int row) const override {
    if (each == 1) {
      for_vectors(x.columns, [&](int i, int count) INLINED {
        apply(x[row] + i, count, load_some(gate[row] + i, count));
      });
      return;
    }
    for (int run = 0; run < gate.columns; ++run) {
      const Vec gates = splat(gate[row][run]);
      for_vectors(each,
                  [&](int i, int count) INLINED { apply(x[row] + run * each + i, count, gates); });
    }
  }

  INLINE void apply(float* at, int count, Vec gates) const {
    const Vec value = load_some(at, count);
    store_some(at, count, is_softplus ? value * softplus(gates) : times_sigmoid(value, gates));
  }
};

// A row of logits is long, so each is cut into tasks.
struct SoftCap : Op {
  using Op::Op;
  static constexpr int kColumnsPerTask = 8192;
  Matrix<float> x = args["x"];
  float cap = args["cap"];

  int parts = ceil_div(x.columns, kColumnsPerTask);

  int tasks(int rows) const override { return rows * parts; }

  void run(Task& task) const override {
    const int first = task.index % parts * kColumnsPerTask;
    float* own = x[task.index / parts] + first;
    for_vectors(std::min(kColumnsPerTask, x.columns - first), [&](int i, int count) INLINED {
      store_some(own + i, count, soft_capped(load_some(own + i, count), cap));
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
const Registration soft_cap_op("soft_cap", make_op<SoftCap>);
const Registration gated_norm_op("gated_norm", make_op<GatedNorm>);

}  // namespace
