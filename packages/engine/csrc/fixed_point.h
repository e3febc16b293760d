// Products of 16-bit integers. One instruction does two in each lane, and their sums are exact, so
// the order in which they are added does not matter.
#pragma once

#include "vec.h"

constexpr float kLargestCode = 32765;  // with room for a key's low bits

// In each lane, adds the products of the two 16-bit integers in `pairs` by the two in `other`.
INLINE Ints dot_pairs(Ints sums, Ints pairs, int32_t other) {
  [[maybe_unused]] const Ints others = Ints{} + other;
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, (__m512i)others);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)pairs, (__m256i)others);
#elif defined(__aarch64__)
  const int16x4_t both = vreinterpret_s16_s32(vdup_n_s32(other));
  const int32x4_t firsts = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)pairs), both, 0);
  return (Ints)vmlal_lane_s16(firsts, vshrn_n_s32((int32x4_t)pairs, 16), both, 1);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  // In place, or the compiler would move a tile's sums among the registers, and spill some.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)pairs, (__m256i)others)));
  return sums;
#elif defined(__SSE2__)
#if defined(__AVX512F__)
  const auto products = _mm512_madd_epi16((__m512i)pairs, (__m512i)others);
#else
  const auto products = _mm_madd_epi16((__m128i)pairs, (__m128i)others);
#endif
  return in_register((Ints)((Bits)sums + (Bits)products));
#else
  auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
  return (Ints)((Bits)sums + (Bits)(low(pairs) * low(others)) +
                (Bits)((pairs >> 16) * (others >> 16)));
#endif
}

// Some rows of integers, `stride` apart.
template <int Rows>
struct RowStarts {
  const int16_t* at[Rows];

  // Each start is hidden from the compiler, which would keep every row's every offset in a
  // register.
  INLINE RowStarts(const int16_t* first, int64_t stride) {
    UNROLL for (int r = 0; r < Rows; ++r, first += stride) {
      asm("" : "+r"(first));
      at[r] = first;
    }
  }

  INLINE const int16_t* operator[](int r) const { return at[r]; }
};

// sums[r][v] += pairs[v] . that pair of row r
template <int Rows, int Vectors, class Starts>
INLINE void add_pair_products(Ints (&sums)[Rows][Vectors], const Starts& rows, int pair,
                              const Ints (&pairs)[Vectors]) {
  Ints held[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) held[v] = in_register(pairs[v]);
  UNROLL for (int r = 0; r < Rows; ++r) {
    const int32_t own = read_as<int32_t>(rows[r] + 2 * pair);
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_pairs(sums[r][v], held[v], own);
  }
}

// Rounds x * factor to nearest. It must fit.
INLINE void store_rounded(int16_t* to, Vec x, float factor) {
  const Vec shifted = fma(x, splat(factor), splat(0x1.8p23f));  // has the integer in its low bits
  const Shorts codes = __builtin_convertvector((Bits)shifted, Shorts);
  std::memcpy(to, &codes, sizeof codes);
}

// The same for a run of floats, whose count is a multiple of 16.
INLINE void store_rounded(int16_t* to, const float* x, int count, float factor) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  for (int i = 0; i < count; i += 2 * kLanes) {
    auto low_bits = [&](const float* at) INLINED {
      return (__m256i)((Bits)fma(load(at), splat(factor), splat(0x1.8p23f)) & 0xffff);
    };
    const __m256i codes = _mm256_packus_epi32(low_bits(x + i), low_bits(x + i + kLanes));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), _mm256_permute4x64_epi64(codes, 0xd8));
  }
#else
  for (int i = 0; i < count; i += kLanes) store_rounded(to + i, load(x + i), factor);
#endif
}

// The least scale at which some numbers fit 16 bits, and a norm of theirs is within `most_norm`.
// That limit is what keeps their products' sum within 32 bits. A NaN norm gives a NaN.
INLINE float fixed_scale(float peak, float norm, float most_norm) {
  const float by_peak = peak * (1 / kLargestCode), by_norm = norm * (1 / most_norm);
  const float scale = by_peak > by_norm ? by_peak : by_norm;
  return scale < 0x1p-100f ? 0x1p-100f : scale;
}
