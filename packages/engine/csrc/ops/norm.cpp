// The residual addition, fused with the norm that follows it or alone; and scaling an update.
#include "ops/norm.h"

#include "op.h"

namespace {

struct Norm : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"], residual = args["residual"];
  Matrix<const float> update = args["update"];
  const float *weight = args["weight"], *bias = args["bias"];
  float eps = args["eps"];

  void run_row(int row) const override {
    float* x = residual[row];
    if (update.data) {
      for (int i = 0; i < out.columns; ++i) x[i] += update[row][i];
    }
    normalize(out[row], x, out.columns, weight, bias, eps);
  }
};

struct Add : RowOp {
  using RowOp::RowOp;
  Matrix<float> residual = args["residual"];
  Matrix<const float> update = args["update"];

  void run_row(int row) const override {
    for (int i = 0; i < residual.columns; ++i) residual[row][i] += update[row][i];
  }
};

struct Scale : RowOp {
  using RowOp::RowOp;
  Matrix<float> x = args["x"];
  float factor = args["factor"];

  void run_row(int row) const override {
    for (int i = 0; i < x.columns; ++i) x[row][i] *= factor;
  }
};

const Registration scale_op("scale", make_op<Scale>);
const Registration norm_op("norm", make_op<Norm>);
const Registration add_op("add", make_op<Add>);

}  // namespace
