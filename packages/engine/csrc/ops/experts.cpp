// A mixture of experts: rows are routed, sorted by expert, multiplied in blocks, and summed.
#include <vector>

#include "ops/product.h"

namespace {

// A pair is a row and one of its experts. This bounds the blocks of pairs that share an expert.
int most_blocks(int pairs, int experts) { return std::min(pairs, experts + pairs / kBlockRows); }

// The first of the greatest among those that `is_open` allows.
template <class IsOpen>
int best_of(const float* values, int count, IsOpen is_open) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (is_open(i) && (best < 0 || values[i] > values[best])) best = i;
  }
  return best;
}

struct Route : Op {
  using Op::Op;
  Matrix<int32_t> ids = args["ids"];  // in rising order, which is that of the final sum
  Matrix<float> weights = args["weights"];
  Matrix<const float> logits = args["logits"];
  // These three may be null.
  const float *bias = args["bias"], *logit_bias = args["logit_bias"];
  const float* expert_factors = args["expert_factors"];
  int weighs_inputs = args["weighs_inputs"];
  int is_sigmoid = args["is_sigmoid"], normalizes = args["normalizes"];
  int groups = args["groups"], chosen_groups = args["chosen_groups"];
  float factor = args["factor"];

  static constexpr int kRowsPerTask = 8;
  enum State { kClosed, kOpen, kChosen };
  int experts = logits.columns, padded = round_up(experts, kLanes);

  int tasks(int rows) const override { return ceil_div(rows, kRowsPerTask); }
  size_t scratch_size() const override { return 4 * padded; }

  void run(Task& task) const override {
    float *scores = task.scratch, *keys = scores + padded, *states = keys + padded;
    const int end = std::min(task.rows, (task.index + 1) * kRowsPerTask);
    for (int row = task.index * kRowsPerTask; row < end; ++row) {
      for (int e = 0; e < experts; ++e) keys[e] = logits[row][e] + (logit_bias ? logit_bias[e] : 0);
      score(scores, keys);
      const float* chooses = weighs_inputs ? keys : scores;
      for (int e = 0; e < experts; ++e) keys[e] = chooses[e] + (bias ? bias[e] : 0);
      open_groups(states, keys, states + padded);
      for (int k = 0; k < ids.columns; ++k) {
        states[best_of(keys, experts, [&](int e) { return states[e] == kOpen; })] = kChosen;
      }
      float total = 1e-20f;
      for (int e = 0, k = 0; e < experts; ++e) {
        if (states[e] == kChosen) ids[row][k++] = e, total += scores[e];
      }
      for (int k = 0; k < ids.columns; ++k) {
        weights[row][k] = scores[ids[row][k]] / (normalizes ? total : 1) * factor;
        if (expert_factors) weights[row][k] *= expert_factors[ids[row][k]];
      }
    }
  }

  void score(float* scores, const float* row) const {
    auto at = [&](int e) { return load_some(row + e, experts - e, -kInfinity); };
    Vec peaks = splat(-kInfinity), totals{};
    for (int e = 0; e < experts; e += kLanes) peaks = max(peaks, at(e));
    const float peak = max_lanes(peaks);
    for (int e = 0; e < experts; e += kLanes) totals += exp(at(e) - peak);
    const float total = sum_lanes(totals);
    for (int e = 0; e < experts; e += kLanes) {
      store(scores + e, is_sigmoid ? sigmoid(at(e)) : exp(at(e) - peak) / total);
    }
  }

  void open_groups(float* states, const float* keys, float* worths) const {
    const int size = experts / groups;
    std::fill_n(states, experts, groups > chosen_groups ? kClosed : kOpen);
    if (groups == chosen_groups) return;
    for (int g = 0; g < groups; ++g, keys += size) {
      const int best = best_of(keys, size, [](int) { return true; });
      const int next = is_sigmoid ? best_of(keys, size, [&](int e) { return e != best; }) : -1;
      worths[g] = keys[best] + (next < 0 ? 0 : keys[next]);
    }
    for (int i = 0; i < chosen_groups; ++i) {
      const int g = best_of(worths, groups, [&](int g) { return states[g * size] == kClosed; });
      std::fill_n(states + g * size, size, kOpen);
    }
  }
};

// A counting sort. It gives each pair its place, and lists the blocks: begin, rows and expert.
// A pair whose expert is not among the matrices gets the place -1.
struct SortPairs : Op {
  using Op::Op;
  Matrix<int32_t> places = args["places"], blocks = args["blocks"];
  Matrix<const int32_t> ids = args["ids"];
  int first = args["first"], experts = args["count"];

  bool holds(int id) const { return id >= first && id < first + experts; }

  int tasks(int) const override { return 1; }

  void run(Task& task) const override {
    std::vector<int> next(experts);
    for (int row = 0; row < task.rows; ++row) {
      for (int k = 0; k < ids.columns; ++k) {
        if (holds(ids[row][k])) ++next[ids[row][k] - first];
      }
    }
    int block = 0, begin = 0;
    for (int e = 0; e < experts; ++e) {
      const int rows = std::exchange(next[e], begin), parts = ceil_div(rows, kBlockRows);
      for (int i = 0; i < parts; ++i, ++block) {
        blocks[block][0] = begin + rows * i / parts;
        blocks[block][1] = rows * (i + 1) / parts - rows * i / parts;
        blocks[block][2] = e;
      }
      begin += rows;
    }
    const int listed = most_blocks(task.rows * ids.columns, experts);
    for (; block < listed; ++block) std::fill_n(blocks[block], 3, 0);
    for (int row = 0; row < task.rows; ++row) {
      for (int k = 0; k < ids.columns; ++k) {
        places[row][k] = holds(ids[row][k]) ? next[ids[row][k] - first]++ : -1;
      }
    }
  }
};

struct Dispatch : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"], weights = args["weights"];  // which may be null
  Matrix<const int32_t> places = args["places"];

  void run_row(int row) const override {
    for (int k = 0; k < places.columns; ++k) {
      if (places[row][k] < 0) continue;
      float* own = out[places[row][k]];
      std::copy_n(x[row], x.columns, own);
      if (!weights.data) continue;
      const float weight = weights[row][k];
      for (int i = 0; i < x.columns; ++i) own[i] *= weight;
    }
  }
};

struct ExpertLinear : Product {
  using Product::Product;
  Matrix<const int32_t> blocks = args["blocks"];
  int chosen = args["chosen"];

  int tasks(int rows) const override { return most_blocks(rows * chosen, count) * width; }

  void run(Task& task) const override {
    const int32_t* block = blocks[task.index / width];
    // Clamped, since a task that has been taken away may read a list that is no more.
    const int begin = std::clamp(int{block[0]}, 0, x.rows);
    const int rows = std::clamp(int{block[1]}, 0, std::min(kBlockRows, x.rows - begin));
    const int expert = std::clamp(int{block[2]}, 0, count - 1);
    const int panel = task.index % width;
    PanelRow* sums = reinterpret_cast<PanelRow*>(task.scratch);
    if (rows) format->multiply(sums, rows_of(begin, rows, 0), expert * width + panel);
    if (task.commit()) finish(sums, out[begin], rows, panel, expert);
  }
};

struct Combine : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"], weights = args["weights"];  // which may be null
  Matrix<const int32_t> places = args["places"];

  void run_row(int row) const override {
    for (int i = 0; i < out.columns; i += kLanes) {
      Vec sum{};
      for (int k = 0; k < places.columns; ++k) {
        if (places[row][k] < 0) continue;
        const Vec weight = splat(weights.data ? weights[row][k] : 1);
        sum = fma(weight, load_some(x[places[row][k]] + i, out.columns - i), sum);
      }
      store_some(out[row] + i, out.columns - i, sum);
    }
  }
};

const Registration route_op("route", make_op<Route>);
const Registration sort_pairs_op("sort_pairs", make_op<SortPairs>);
const Registration dispatch_op("dispatch", make_op<Dispatch>);
const Registration combine_op("combine", make_op<Combine>);
const Registration expert_linear_op("expert_linear", make_op<ExpertLinear>);

}  // namespace
