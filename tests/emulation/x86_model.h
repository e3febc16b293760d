// Included before each source: scalar code in place of the intrinsics that AVX2 lacks.
//
// Each follows the operation that Intel's manual gives. An intrinsic that is missing here does not
// compile ("target specific option mismatch").
#pragma once

// These come first, so that the macros below leave them alone.
#include <bits/stdc++.h>
#include <cpuid.h>
#include <immintrin.h>
#include <unistd.h>

#pragma GCC push_options
#pragma GCC optimize("O3")

#define MODEL [[gnu::noinline, maybe_unused]] static

namespace model {

// A register's elements.
template <class T, class Register>
[[gnu::always_inline]] inline auto as(const Register& x) {
  constexpr int kBytes = sizeof x;
  struct {
    T at[kBytes / sizeof(T)];
    [[gnu::always_inline]] T operator[](int i) const { return at[i]; }
  } elements;
  __builtin_memcpy(&elements, &x, sizeof x);
  return elements;
}

// The register whose element i is `value`.
#define EACH(Register, T, value)                                            \
  ({                                                                        \
    T out[sizeof(Register) / sizeof(T)];                                    \
    for (int i = 0; i < int{sizeof out / sizeof(T)}; ++i) out[i] = (value); \
    as<Register>(out)[0];                                                   \
  })

// The sum of the products of the elements that lie in lane `i` of 32 bits. It wraps around.
template <class A, class B, class Register>
[[gnu::always_inline]] inline uint32_t dot(const Register& a, const Register& b, int i) {
  constexpr int kCount = 4 / sizeof(A);
  uint32_t sum = 0;
  for (int j = kCount * i; j < kCount * (i + 1); ++j) sum += as<A>(a)[j] * as<B>(b)[j];
  return sum;
}

template <class A, class B, class Register>
MODEL Register add_dot(Register sums, Register a, Register b) {
  return EACH(Register, uint32_t, as<uint32_t>(sums)[i] + (dot<A, B>(a, b, i)));
}

template <class To, class From, class Register>
MODEL __m512i widen(__mmask16 mask, Register x) {
  return EACH(__m512i, To, mask >> i & 1 ? as<From>(x)[i] : 0);
}

MODEL __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return EACH(__m512, float, __builtin_fmaf(a[i], b[i], c[i]));
}

MODEL __mmask16 signs(__m512i x) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (as<int32_t>(x)[i] < 0) << i;
  return mask;
}

MODEL __m512 from_halves(__mmask16 mask, __m256i x) {
  return EACH(__m512, float, mask >> i & 1 ? _cvtsh_ss(as<uint16_t>(x)[i]) : 0);
}

template <int Rounding>
MODEL __m256i to_halves(__mmask16 mask, __m512 x) {
  return EACH(__m256i, uint16_t, mask >> i & 1 ? _cvtss_sh(x[i], Rounding) : 0);
}

template <class T>
MODEL __m512i repeat(T x) {
  return EACH(__m512i, T, x);
}

MODEL __m512i repeat_four(__mmask16 mask, __m128i x) {
  return EACH(__m512i, int32_t, mask >> i & 1 ? as<int32_t>(x)[i % 4] : 0);
}

MODEL __m512i maddubs(__m512i a, __m512i b) {
  auto product = [&](int j) { return as<uint8_t>(a)[j] * as<int8_t>(b)[j]; };
  return EACH(__m512i, int16_t, std::clamp(product(2 * i) + product(2 * i + 1), -32768, 32767));
}

// Within each 16 bytes, as the next is.
MODEL __m512i shuffle_bytes(__m512i table, __m512i indices) {
  const auto index = as<int8_t>(indices);
  return EACH(__m512i, int8_t, index[i] < 0 ? 0 : as<int8_t>(table)[i / 16 * 16 + index[i] % 16]);
}

template <class T, bool High>
MODEL __m512i unpack(__m512i a, __m512i b) {
  constexpr int kCount = 16 / sizeof(T);
  return EACH(__m512i, T, as<T>(i % 2 ? b : a)[i - i % kCount + (i % kCount + High * kCount) / 2]);
}

// The bf16 instructions take subnormals for zeros, and give none.
inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }

MODEL __m256bh to_bfloats(__m512 x) {
  auto rounded = [](float value) {
    const uint32_t bits = as<uint32_t>(flushed(value))[0];
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return EACH(__m256bh, uint16_t, rounded(x[i]));
}

// The odd product is added first.
MODEL __m512 dot_bfloats(__m512 sums, __m512bh a, __m512bh b) {
  auto add = [&](float sum, int j) {
    auto wide = [&](const __m512bh& x) { return as<float>(uint32_t{as<uint16_t>(x)[j]} << 16)[0]; };
    return flushed(__builtin_fmaf(flushed(wide(a)), flushed(wide(b)), sum));
  };
  return EACH(__m512, float, add(add(flushed(sums[i]), 2 * i + 1), 2 * i));
}

// It has every feature.
inline int cpuid(unsigned* a, unsigned* b, unsigned* c, unsigned* d) {
  *a = *b = *c = *d = ~0u;
  return 1;
}

}  // namespace model

#include "amx_model.h"

#pragma GCC pop_options

#undef _mm512_maskz_cvtps_ph  // a macro unless the compiler optimizes
#define _mm256_dpbusd_avx_epi32 model::add_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 model::add_dot<int16_t, int16_t>
#define _mm512_cvtneps_pbh model::to_bfloats
#define _mm512_dpbf16_ps model::dot_bfloats
#define _mm512_dpbusd_epi32 model::add_dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 model::add_dot<int16_t, int16_t>
#define _mm512_fmadd_ps model::fmadd
#define _mm512_madd_epi16(...) model::add_dot<int16_t, int16_t>(__m512i{}, __VA_ARGS__)
#define _mm512_maddubs_epi16 model::maddubs
#define _mm512_maskz_broadcast_i32x4 model::repeat_four
#define _mm512_maskz_cvtepi8_epi32 model::widen<int32_t, int8_t>
#define _mm512_maskz_cvtph_ps model::from_halves
#define _mm512_maskz_cvtps_ph(mask, x, rounding) model::to_halves<rounding>(mask, x)
#define _mm512_movepi32_mask model::signs
#define _mm512_set1_epi16 model::repeat<int16_t>
#define _mm512_shuffle_epi8 model::shuffle_bytes
#define _mm512_unpackhi_epi8 model::unpack<int8_t, true>
#define _mm512_unpacklo_epi8 model::unpack<int8_t, false>

#define __builtin_cpu_supports(feature) true
#define __get_cpuid(leaf, ...) model::cpuid(__VA_ARGS__)
#define __get_cpuid_count(leaf, subleaf, ...) model::cpuid(__VA_ARGS__)
#define target(features)  // in an attribute, which would let the compiler emit them
#define asm(...) void()   // the kernels' are empty, and name registers that are not there

#if defined(MODEL_AVXVNNI)
#define __AVXVNNI__ 1
#endif
#if defined(MODEL_AVX512)
#define __AVX512F__ 1
#endif
#if defined(MODEL_AVX512VNNI)
#define __AVX512VNNI__ 1
#endif

// Unrolled tiles of vectors that the compiler has to cut up would take minutes to build.
#include "vec.h"
#undef UNROLL
#define UNROLL
