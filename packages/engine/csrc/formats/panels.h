// Weights lie in panels, each of two vectors of output columns. This reads one row of a panel.
#pragma once

#include "vec.h"

constexpr int kPanel = 2 * kLanes;

struct PanelRow {
  Vec low, high;

  float operator[](int column) const {
    return column < kLanes ? low[column] : high[column - kLanes];
  }
};

template <class Weight>
INLINE PanelRow decode(const Weight* row) {
  return {load(row), load(row + kLanes)};
}

// bf16 columns are packed in pairs (j, j + kLanes), so that a shift and a mask widen both vectors.
INLINE PanelRow decode(const BFloat* row) {
  Bits pairs = read_as<Bits>(row);
  return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
}

// Paired likewise. Moved into the bits of an fp16, each is 1/256 of its value.
INLINE PanelRow decode(const Fp8* row) {
  auto widened = [](Shorts high_bytes) {
    return from_halves((Shorts)((SignedShorts)high_bytes >> 1) & 0xbf80);
  };
  Shorts pairs = read_as<Shorts>(row);
  return {widened(pairs << 8), widened(pairs)};
}

template <class Weight>
INLINE PanelRow decode_at(const uint8_t* row) {
  return decode(reinterpret_cast<const Weight*>(row));
}
