// Products and bounds, element by element.
#include "op.h"
#include "vec_math.h"

namespace {

struct MultiplyElements : RowOp {
  using RowOp::RowOp;
  Matrix<float> x = args["x"];
  Matrix<const float> by = args["by"];
  int has_gelu = args["has_gelu"];

  void run_row(int row) const override {
    for_vectors(x.columns, [&](int i, int count) INLINED {
      const Vec factor = by.columns == 1 ? splat(*by[row]) : load_some(by[row] + i, count);
      const Vec value = load_some(x[row] + i, count);
      store_some(x[row] + i, count, value * (has_gelu ? gelu_tanh(factor) : factor));
    });
  }
};

struct ClampElements : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"];
  float low = args["low"], high = args["high"];

  void run_row(int row) const override {
    std::transform(x[row], x[row] + x.columns, out[row],
                   [&](float value) { return std::min(std::max(value, low), high); });
  }
};

const Registration multiply_op("multiply", make_op<MultiplyElements>);
const Registration clamp_op("clamp", make_op<ClampElements>);

}  // namespace
