// Reading packed weights: panels of two vectors of output columns, laid out [panel][input][column].
#pragma once

#include "vec.h"

constexpr int kPanel = 2 * kLanes;

struct PanelRow {
  Vec low, high;
};

// The weight decoders. Each widens the weights of one input to fp32.
template <class Weight>
INLINE PanelRow decode(const Weight* row) {
  return {load(row), load(row + kLanes)};
}

// bf16 columns are packed in pairs (j, j + kLanes), so that a shift and a mask widen both vectors.
INLINE PanelRow decode(const BFloat* row) {
  Bits pairs = read_as<Bits>(row);
  return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
}
