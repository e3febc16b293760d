// The residual addition: fused with the norm that follows it, or alone.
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

const Registration norm_op("norm", make_op<Norm>);
const Registration add_op("add", make_op<Add>);

}  // namespace
