// Matrix multiplication by packed weights, with the bias and the activation fused in.
#include "ops/linear.h"

namespace {

// Brings activations to the form that a matrix takes, unless they are so few that its tasks will.
struct Encode : Op {
  using Op::Op;
  std::unique_ptr<Format> format = make_format(args);
  Matrix<uint8_t> encoded = args["encoded"];
  Matrix<const float> x = args["x"];
  int parts = args["parts"], copies = args["copies"];  // of a row; and rows for each that counts
  int row_bytes = args["row_bytes"], few_rows = args["few_rows"];

  static constexpr int kRowsPerTask = 4;

  int tasks(int rows) const override {
    return rows > few_rows ? ceil_div(rows * copies, kRowsPerTask) : 0;
  }

  void run(Task& task) const override {
    const int end = std::min(task.rows * copies, (task.index + 1) * kRowsPerTask);
    for (int row = task.index * kRowsPerTask; row < end; ++row) {
      for (int part = 0; part < parts; ++part) {
        format->encode(encoded[row] + part * row_bytes, x[row] + part * (x.columns / parts));
      }
    }
  }
};

const Registration encode_op("encode", make_op<Encode>);
const Registration linear_op("linear", make_op<Linear>);

}  // namespace
