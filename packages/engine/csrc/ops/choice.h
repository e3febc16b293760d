// What every choice of a token starts from: bias, penalties and filters, with no sort.
#pragma once

#include <cmath>

#include "op.h"
#include "ops/noise.h"

constexpr int kChains = 4;  // independent sums, to hide the latency of an addition
constexpr int kNoToken = -1;

// The total weight, or with `Count` the number, of the tokens that weigh at least `floor`.
template <bool Count>
float measure(const float* weights, int size, float floor) {
  Vec sums[kChains] = {};
  for (int i = 0; i < size; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) {
      Vec weight = load(weights + i + c * kLanes);
      sums[c] += select(weight >= floor, Count ? splat(1) : weight, Vec{});
    }
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The highest floor, from `floor` to 1, that keeps a measure of at least `wanted`. Positive floats
// are ordered like their bits, so a bisection of the bits finds it exactly.
template <bool Count>
float raise_floor(const float* weights, int size, float floor, float wanted) {
  const float one = 1;
  uint32_t low = read_as<uint32_t>(&floor), high = read_as<uint32_t>(&one) + 1;
  while (high - low > 1) {
    uint32_t middle = low + (high - low) / 2;
    (measure<Count>(weights, size, read_as<float>(&middle)) >= wanted ? low : high) = middle;
  }
  return read_as<float>(&low);
}

inline int first_equal(const float* values, float wanted) {
  int i = 0;
  while (!any(load(values + i) == wanted)) i += kLanes;
  while (values[i] != wanted) ++i;
  return i;
}

// The token with the highest weight over noise is distributed as the weights are.
inline int draw(float* weights, int size, float floor, const Noise& noise) {
  Vec peaks{};
  for (int i = 0; i < size; i += kLanes) {
    Vec weight = load(weights + i);
    Ints kept = weight >= floor;
    Vec speed = any(kept) ? select(kept, weight / noise(i), Vec{}) : Vec{};
    store(weights + i, speed);
    peaks = max(peaks, speed);
  }
  return max_lanes(peaks) > 0 ? first_equal(weights, max_lanes(peaks)) : kNoToken;
}

// An op with a task for each entry of a batch.
struct Choice : Op {
  using Op::Op;
  Matrix<const float> logits = args["logits"];
  const int32_t *slots = args["slots"], *ends = args["ends"], *computed = args["computed"];
  Matrix<const int32_t> tokens = args["tokens"];
  const int32_t* lengths = args["lengths"];
  const int32_t *prompt_lengths = args["prompt_lengths"], *min_lengths = args["min_lengths"];
  const int64_t* seed = args["seed"];
  const int32_t* top_k = args["top_k"];
  const float *temperature = args["temperature"], *top_p = args["top_p"], *min_p = args["min_p"];
  const float* repetition_penalty = args["repetition_penalty"];
  const float* frequency_penalty = args["frequency_penalty"];
  const float* presence_penalty = args["presence_penalty"];
  Matrix<const int32_t> stop_ids = args["stop_ids"], bias_ids = args["bias_ids"];
  Matrix<const float> bias_values = args["bias_values"];

  int size = round_up(logits.columns, kChains* kLanes);

  int tasks(int rows) const override { return rows; }
  size_t scratch_size() const override { return 2 * size; }

  // Of the token to choose; 0 if the entry is spare, or in the middle of its prompt.
  int position_of(int row) const {
    const int position = computed[slots[row]] + ends[row];
    return ends[row] && position >= lengths[slots[row]] ? position : 0;
  }

  // Writes `size` scores, and uses as many floats after them. Returns the highest, or a NaN.
  float score(float* scores, int row, int position) const {
    std::fill(std::copy_n(logits[row], logits.columns, scores), scores + size, -kInfinity);
    adjust(scores, slots[row], position);
    penalize(scores, slots[row], position, scores + size);
    Vec peaks = splat(-kInfinity);
    Ints broken{};
    for (int i = 0; i < size; i += kLanes) {
      Vec score = load(scores + i);
      peaks = max(peaks, score);
      broken |= score != score;
    }
    return any(broken) ? NAN : max_lanes(peaks);
  }

  // Makes the scores probabilities over that of the likeliest token. Returns the least that counts.
  float filter(float* weights, int slot, float peak) const {
    const float sharpness = 1 / temperature[slot];
    for (int i = 0; i < size; i += kLanes) {
      store(weights + i, exp((load(weights + i) - peak) * sharpness));
    }
    float floor = std::max(min_p[slot], std::numeric_limits<float>::min());
    if (top_k[slot] > 0) floor = raise_floor<true>(weights, size, floor, top_k[slot]);
    if (top_p[slot] < 1) {
      float wanted = top_p[slot] * measure<false>(weights, size, floor);
      floor = raise_floor<false>(weights, size, floor, wanted);
    }
    return floor;
  }

 private:
  void adjust(float* scores, int slot, int length) const {
    for (int i = 0; i < bias_ids.columns && bias_ids[slot][i] >= 0; ++i) {
      scores[bias_ids[slot][i]] += bias_values[slot][i];
    }
    if (length >= min_lengths[slot]) return;
    for (int i = 0; i < stop_ids.columns && stop_ids[slot][i] >= 0; ++i) {
      scores[stop_ids[slot][i]] = -kInfinity;
    }
  }

  // Counts from the token history, so that there is no state to rebuild or roll back.
  void penalize(float* scores, int slot, int length, float* counts) const {
    const float repetition = repetition_penalty[slot];
    if (repetition == 1 && frequency_penalty[slot] == 0 && presence_penalty[slot] == 0) return;
    const int32_t* history = tokens[slot];
    for (int i = 0; i < length; ++i) counts[history[i]] = 0;
    for (int i = prompt_lengths[slot]; i < length; ++i) ++counts[history[i]];
    for (int i = 0; i < length; ++i) {
      float &score = scores[history[i]], count = std::exchange(counts[history[i]], -1.f);
      if (count < 0) continue;  // already done
      score = score > 0 ? score / repetition : score * repetition;
      score -= frequency_penalty[slot] * count;
      if (count > 0) score -= presence_penalty[slot];
    }
  }
};
