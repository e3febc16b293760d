// Writing drafts after a sequence's tokens, and laying them out for the target to score.
#include "op.h"

namespace {

struct Match : RowOp {
  using RowOp::RowOp;
  const int32_t *slots = args["slots"], *lengths = args["lengths"];
  Matrix<const int32_t> widths = args["widths"];
  Matrix<int32_t> tokens = args["tokens"];
  int32_t *drafted = args["drafted"], *grades = args["grades"];
  int least = args["least"], most = args["most"];

  void run_row(int row) const override {
    if (*std::max_element(widths[row], widths[row] + widths.columns) == 0) return;
    const int slot = slots[row], length = lengths[slot];
    int32_t* history = tokens[slot];
    int best = least - 1, source = 0;
    for (int end = length - 1; end > best && best < most; --end) {
      int size = 0;
      while (size < std::min(most, end) && history[end - 1 - size] == history[length - 1 - size]) {
        ++size;
      }
      if (size > best) best = size, source = end;
    }
    grades[slot] = source ? std::min(32 - __builtin_clz(best), widths.columns - 1) : 0;
    drafted[slot] = source ? widths[row][grades[slot]] : 0;
    for (int i = 0; i < drafted[slot]; ++i) history[length + i] = history[source + i];
  }
};

struct Propose : RowOp {
  using RowOp::RowOp;
  const int32_t *chosen = args["chosen"], *slots = args["slots"], *ends = args["ends"];
  const int32_t *lengths = args["lengths"], *computed = args["computed"];
  Matrix<int32_t> tokens = args["tokens"];
  int32_t* drafted = args["drafted"];

  void run_row(int row) const override {
    const int slot = slots[row], position = computed[slot] + ends[row];
    if (!ends[row] || chosen[row] < 0 || position != lengths[slot] + drafted[slot]) return;
    tokens[slot][position] = chosen[row];
    ++drafted[slot];
  }
};

struct Append : Op {
  using Op::Op;
  int32_t *sizes = args["sizes"], *slots = args["slots"], *starts = args["starts"];
  int32_t *ends = args["ends"], *token_ids = args["token_ids"], *token_slots = args["token_slots"];
  Matrix<const int32_t> tokens = args["tokens"];
  const int32_t *lengths = args["lengths"], *drafted = args["drafted"];
  int32_t* draft_entries = args["draft_entries"];
  int first_row = args["first_row"], sequences = args["sequences"];

  int tasks(int) const override { return 1; }

  void run(Task& task) const override {
    int row = first_row, entry = sequences;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int slot = slots[sequence];
      draft_entries[slot] = entry;
      for (int i = 0; i < drafted[slot]; ++i) {
        token_ids[row] = tokens[slot][lengths[slot] + i];
        slots[entry] = slot;
        ends[entry] = i + 2;
        starts[++entry] = ++row;
      }
    }
    sizes[0] = row;
    sizes[1] = entry;
    for (int spare = row; entry < task.rows; ++entry) {
      slots[entry] = ends[entry] = 0;
      starts[entry + 1] = row;
      token_slots[spare++] = -1;
    }
  }
};

struct Successors : RowOp {
  using RowOp::RowOp;
  int32_t* out = args["out"];
  const int32_t *token_slots = args["token_slots"], *positions = args["positions"];
  Matrix<const int32_t> tokens = args["tokens"];

  void run_row(int row) const override {
    out[row] = token_slots[row] < 0 ? 0 : tokens[token_slots[row]][positions[row] + 1];
  }
};

struct Spread : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> logits = args["logits"];
  const int32_t* columns = args["columns"];

  void run_row(int row) const override {
    for (int i = 0; i < out.columns; ++i) {
      out[row][i] = columns[i] < 0 ? -kInfinity : logits[row][columns[i]];
    }
  }
};

const Registration match_op("match", make_op<Match>);
const Registration propose_op("propose", make_op<Propose>);
const Registration append_op("append", make_op<Append>);
const Registration successors_op("successors", make_op<Successors>);
const Registration spread_op("spread", make_op<Spread>);

}  // namespace
