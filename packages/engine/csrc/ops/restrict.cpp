// Applying a bitmask of allowed tokens to rows of logits.
#include "op.h"

namespace {

struct Restrict : Op {
  using Op::Op;
  Matrix<float> logits = args["logits"];
  const int32_t* rows = args["rows"];
  Matrix<const int32_t> allowed = args["allowed"];

  int tasks(int masks) const override { return masks; }

  void run(Task& task) const override {
    float* row = logits[rows[task.index]];
    const Ints bits = 1 << lane_numbers();
    for (int i = 0; i < logits.columns; i += kLanes) {
      const Ints kept = (allowed[task.index][i / 32] >> i % 32 & bits) != 0;
      const int count = logits.columns - i;
      store_some(row + i, count, select(kept, load_some(row + i, count), splat(-kInfinity)));
    }
  }
};

const Registration restrict_op("restrict", make_op<Restrict>);

}  // namespace
