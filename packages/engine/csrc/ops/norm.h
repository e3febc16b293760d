// Normalizing one row, for the norm op and for the per-head norms of queries and keys.
#pragma once

#include <cmath>

#include "vec.h"

// An RMS norm, or with a bias a layer norm, which also takes out the mean. `out` may be `x`,
// and `weight` may be null.
inline void normalize(float* out, const float* x, int size, const float* weight, const float* bias,
                      float eps) {
  float mean = 0;
  if (bias) {
    Vec sum{};
    for_vectors(size, [&](int i, int count) INLINED { sum += load_some(x + i, count); });
    mean = sum_lanes(sum) / size;
  }
  Vec squares{};
  for_vectors(size, [&](int i, int count) INLINED {
    Vec centred = load_some(x + i, count, mean) - mean;
    squares = fma(centred, centred, squares);
  });
  float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for_vectors(size, [&](int i, int count) INLINED {
    Vec value = (load_some(x + i, count) - mean) * scale;
    if (weight) value *= load_some(weight + i, count);
    store_some(out + i, count, bias ? value + load_some(bias + i, count) : value);
  });
}
