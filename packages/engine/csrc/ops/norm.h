// Normalizing one row, for the norm op and for the per-head norms of queries and keys.
#pragma once

#include <cmath>

#include "vec.h"

// An RMS norm, or with a bias a layer norm, which also takes out the mean. `out` may be `x`.
inline void normalize(float* out, const float* x, int size, const float* weight, const float* bias,
                      float eps) {
  float mean = 0;
  if (bias) {
    Vec sum{};
    for (int i = 0; i < size; i += kLanes) sum += load_some(x + i, size - i);
    mean = sum_lanes(sum) / size;
  }
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    Vec centred = load_some(x + i, size - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for (int i = 0; i < size; i += kLanes) {
    Vec value = (load_some(x + i, size - i) - mean) * scale * load_some(weight + i, size - i);
    store_some(out + i, size - i, bias ? value + load_some(bias + i, size - i) : value);
  }
}
