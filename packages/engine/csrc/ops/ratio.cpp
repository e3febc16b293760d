// Accepting drafts by the ratio of two distributions.
#include "ops/choice.h"

namespace {

constexpr uint64_t kCoinNoise = 1ull << 32, kResidualNoise = 1ull << 33;  // as in drafts.py

struct Weigh : Choice {
  using Choice::Choice;
  Matrix<float> out = args["out"];

  void run(Task& task) const override {
    const int row = task.index, position = position_of(row);
    float* weights = task.scratch;
    std::fill_n(out[row], out.columns, 0.f);
    const float peak = position ? score(weights, row, position) : NAN;
    if (!std::isfinite(peak)) return;
    if (temperature[slots[row]] == 0) {
      out[row][first_equal(weights, peak)] = 1;
      return;
    }
    const float floor = filter(weights, slots[row], peak);
    const float total = measure<false>(weights, size, floor);
    for (int i = 0; i < out.columns; ++i)
      out[row][i] = weights[i] >= floor ? weights[i] / total : 0;
  }
};

struct Settle : Op {
  using Op::Op;
  int32_t* chosen = args["chosen"];
  Matrix<const float> p = args["p"], q = args["q"];
  Matrix<const int32_t> tokens = args["tokens"];
  const int32_t *q_rows = args["q_rows"], *slots = args["slots"], *ends = args["ends"];
  const int32_t *lengths = args["lengths"], *computed = args["computed"];
  const int32_t* drafted = args["drafted"];
  const int64_t* seed = args["seed"];

  int size = round_up(p.columns, kLanes);

  int tasks(int rows) const override { return rows; }
  size_t scratch_size() const override { return size; }

  void run(Task& task) const override {
    const int row = task.index, slot = slots[row], position = computed[slot] + ends[row];
    const int depth = position - lengths[slot];
    if (!ends[row] || depth < 0 || depth >= drafted[slot] || chosen[row] == kNoToken) return;
    const float *ours = p[row], *theirs = q[q_rows[slot] + depth];
    const int token = tokens[slot][position];
    const float coin = std::exp(-Noise(seed[slot], position + kCoinNoise)(0)[0]);
    if (coin * theirs[token] < ours[token]) {
      chosen[row] = token;
      return;
    }
    float* residual = task.scratch;
    for (int i = 0; i < size; ++i) residual[i] = i < p.columns ? ours[i] - theirs[i] : 0;
    const Noise noise(seed[slot], position + kResidualNoise);
    const int other = draw(residual, size, std::numeric_limits<float>::min(), noise);
    if (other != kNoToken) chosen[row] = other;  // else the two differ only by rounding
  }
};

const Registration weigh_op("weigh", make_op<Weigh>);
const Registration settle_op("settle", make_op<Settle>);

}  // namespace
