// Scales one shard's attention by its share of each head's softmax.
#include "op.h"
#include "vec_math.h"

namespace {

struct Reweigh : RowOp {
  using RowOp::RowOp;
  Matrix<float> x = args["x"];
  Matrix<const float> log_sums = args["log_sums"];  // [row][shard][head]
  int shard = args["shard"], shards = args["shards"];

  int heads = log_sums.columns / shards, size = x.columns / heads;

  void run_row(int row) const override {
    for (int first = 0; first < heads; first += kLanes) {  // a head in each lane
      const int count = std::min(kLanes, heads - first);
      auto of = [&](int s) { return load_some(log_sums[row] + s * heads + first, count); };
      Vec peak = of(0), total{};
      for (int s = 1; s < shards; ++s) peak = max(peak, of(s));
      for (int s = 0; s < shards; ++s) total += exp(of(s) - peak);
      const Vec shares = exp(of(shard) - peak) / total;
      for (int lane = 0; lane < count; ++lane) {
        float* head = x[row] + (first + lane) * size;
        for (int i = 0; i < size; ++i) head[i] *= shares[lane];
      }
    }
  }
};

const Registration reweigh_op("reweigh", make_op<Reweigh>);

}  // namespace
