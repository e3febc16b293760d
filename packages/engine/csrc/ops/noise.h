// Sampling noise as a pure function of seed, position and token. backends/noise.py defines it.
#pragma once

#include "vec_math.h"

class Noise {
 public:
  Noise(uint64_t seed, uint64_t position) : key_(mix64(mix64(seed) + position)) {}

  // Exponentially distributed, for the tokens from `first_token` on.
  INLINE Vec operator()(int first_token) const {
    Bits tokens = (Bits)(first_token + lane_numbers());
    Bits hash = mix32(mix32(tokens ^ uint32_t(key_)) + uint32_t(key_ >> 32));
    Vec u = min((to_float((Ints)(hash >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // -log(1 - u). Small values decide the draw, so they must not be lost in the subtraction.
    return select(u < 0.25f, log_ratio(u / (2.f - u)), -log(1.f - u));
  }

 private:
  static uint64_t mix64(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static INLINE Bits mix32(Bits x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }

  uint64_t key_;
};
