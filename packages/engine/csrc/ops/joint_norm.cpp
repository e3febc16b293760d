// The RMS norms of all of a token's query heads and of all its key heads, in two steps.
#include <cmath>

#include "op.h"

namespace {

struct MeanSquares : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> qkv = args["qkv"];
  int queries = args["queries"], keys = args["keys"];
  int all_queries = args["all_queries"], all_keys = args["all_keys"];

  void run_row(int row) const override {
    out[row][0] = sum_of_squares(qkv[row], queries) / all_queries;
    out[row][1] = sum_of_squares(qkv[row] + queries, keys) / all_keys;
  }

  static float sum_of_squares(const float* x, int size) {
    Vec sums{};
    for_vectors(size, [&](int i, int count) INLINED {
      const Vec own = load_some(x + i, count);
      sums = fma(own, own, sums);
    });
    return sum_lanes(sums);
  }
};

struct JointNorm : RowOp {
  using RowOp::RowOp;
  Matrix<float> qkv = args["qkv"];
  Matrix<const float> squares = args["squares"];
  const float* weight = args["weight"];
  int queries = args["queries"], keys = args["keys"];
  float eps = args["eps"];

  void run_row(int row) const override {
    divide(qkv[row], weight, queries, squares[row][0]);
    divide(qkv[row] + queries, weight + queries, keys, squares[row][1]);
  }

  void divide(float* x, const float* weights, int size, float mean_square) const {
    const float scale = 1 / std::sqrt(mean_square + eps);
    for (int i = 0; i < size; ++i) x[i] = x[i] * scale * weights[i];
  }
};

const Registration mean_squares_op("mean_squares", make_op<MeanSquares>);
const Registration joint_norm_op("joint_norm", make_op<JointNorm>);

}  // namespace
