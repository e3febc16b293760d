// Ops that only look rows up: the step's tokens, their embeddings, and chosen hidden states.
#include "op.h"
#include "ops/panels.h"

namespace {

struct Prepare : RowOp {
  using RowOp::RowOp;
  const int32_t *slots = args["slots"], *starts = args["starts"];
  Matrix<const int32_t> tokens = args["tokens"];
  int32_t* computed = args["computed"];
  int32_t *token_ids = args["token_ids"], *positions = args["positions"];
  int32_t *token_slots = args["token_slots"], *last_rows = args["last_rows"];

  void run_row(int sequence, float*) const override {
    int slot = slots[sequence];
    for (int row = starts[sequence]; row < starts[sequence + 1]; ++row) {
      positions[row] = computed[slot]++;
      token_ids[row] = tokens[slot][positions[row]];
      token_slots[row] = slot;
    }
    last_rows[sequence] = starts[sequence + 1] - 1;
  }
};

// Reads the packed form, so that an embedding tied to the output head is stored once.
template <class Weight>
struct Embed : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  const int32_t* ids = args["ids"];
  Matrix<const Weight> panels = args["panels"];

  void run_row(int row, float*) const override {
    const Weight* weights = panels[ids[row] / kPanel];
    int column = ids[row] % kPanel;
    for (int i = 0; i < out.columns; ++i) {
      PanelRow w = decode(weights + i * kPanel);
      out[row][i] = column < kLanes ? w.low[column] : w.high[column - kLanes];
    }
  }
};

struct Gather : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"];
  const int32_t* indices = args["indices"];

  void run_row(int row, float*) const override {
    std::copy_n(x[indices[row]], x.columns, out[row]);
  }
};

const Registration prepare_op("prepare", make_op<Prepare>);
const Registration gather_op("gather", make_op<Gather>);
const Registration embed_op("embed", [](const Arguments& args) {
  return make_op_for<Embed, float, Half, BFloat>(args, "panels");
});

}  // namespace
