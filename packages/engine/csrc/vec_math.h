// Exponentials and logarithms on vectors. They are ours so that no libm version changes a token.
#pragma once

#include <initializer_list>

#include "vec.h"

// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Within 2 ulp. Exactly 1 at 0 and exactly 0 below -87; saturates above 88; NaN stays NaN.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec bounded = min(splat(88.f), x);
  Vec shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  Vec n = shifted - kRounder;
  Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), bounded));
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = fma(series, r, splat(term));
  }
  return select(x < -87.f, Vec{}, series * (Vec)(((Bits)shifted + 127) << 23));
}

INLINE float exp_one(float x) { return exp(splat(x))[0]; }

// 2^x for x <= 0, by a series for 2^r with |r| <= 1/2. Exactly 1 at 0 and exactly 0 from -127 down;
// NaN stays NaN.
template <class... Terms>
INLINE Vec exp2_by(Vec x, float highest, Terms... terms) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a float's exponent in the low bits
  const Vec bounded = max(splat(-127.f), x), shifted = bounded + kRounder;
  const Vec r = bounded - (shifted - kRounder);
  Vec series = splat(highest);
  for (float term : {terms..., 1.f}) series = fma(series, r, splat(term));
  return series * (Vec)((Bits)shifted << 23);
}

// Within 4e-6 of its value.
INLINE Vec rough_exp2(Vec x) {
  return exp2_by(x, 0.00958287326f, 0.0559064813f, 0.240240986f, 0.693124187f);
}

// Within 3e-7 of its value.
INLINE Vec fine_exp2(Vec x) {
  return exp2_by(x, 0.00132647352f, 0.00967151753f, 0.0555073377f, 0.24022242f, 0.693146978f);
}

// log((1 + s) / (1 - s)), for |s| < 0.18.
INLINE Vec log_ratio(Vec s) {
  Vec square = s * s, series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, square, splat(term));
  return s * series;
}

// For positive, normal x.
INLINE Vec log(Vec x) {
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // puts the mantissa between sqrt(1/2) and sqrt(2)
  Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  Vec n = to_float(exponent);
  Vec rest = log_ratio((mantissa - 1.f) / (mantissa + 1.f));
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), rest));
}

// x * sigmoid(gate), of which SiLU and GELU are both cases.
INLINE Vec times_sigmoid(Vec x, Vec gate) { return x / (1.f + exp(-gate)); }
INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }
INLINE Vec gelu_tanh(Vec x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }

// x times the normal distribution's integral, within 1e-6. The series is a minimax fit to the
// binary logarithm of its tail, up to 6.
INLINE Vec gelu(Vec x) {
  const Vec size = min(abs(x), splat(6.f));
  Vec series = splat(2.79811347e-05f);
  for (float term :
       {-0.000722886878f, 0.00792235883f, -0.0531561368f, -0.458971019f, -1.1511338f, -1.f}) {
    series = fma(series, size, splat(term));
  }
  return fma(-size, rough_exp2(series), 0.5f * (x + abs(x)));
}

// cap * tanh(x / cap). Near 0 a series keeps its relative precision. NaN stays NaN.
INLINE Vec soft_capped(Vec x, float cap) {
  const Vec ratio = x * (1 / cap), square = ratio * ratio, small = exp(-2.f * abs(ratio));
  Vec series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) {
    series = fma(series, square, splat(term));
  }
  const Vec far = cap * (1.f - small) / (1.f + small);
  return select(square < 0.0625f, x * series, select(x < 0.f, -far, far));
}

INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
INLINE Vec squared_relu(Vec x) { return max(Vec{}, x) * max(Vec{}, x); }

// The two factors of gpt-oss's gated activation.
INLINE Vec clamped_gate(Vec x) {
  return times_sigmoid(min(splat(7.f), x), 1.702f * min(splat(7.f), x));
}
INLINE Vec clamped_value(Vec x) { return max(splat(-7.f), min(splat(7.f), x)) + 1.f; }

// log(1 + exp(x)). It keeps its relative precision far below 0, where slow decays come from.
INLINE Vec softplus(Vec x) {
  const Vec small = exp(-abs(x));
  return max(Vec{}, x) + select(small > 0.4f, log(1.f + small), log_ratio(small / (2.f + small)));
}
