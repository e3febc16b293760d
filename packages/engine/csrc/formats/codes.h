// Integer dot products: in each lane, four codes of a column by the same four inputs.
#pragma once

#include <algorithm>

#include "vec.h"

constexpr int kBlock = 32;  // inputs

// The greatest size among some blocks of activations.
INLINE float peak_of(const float* x, int count) {
  int32_t bits = 0;
  // As integers, sizes keep their order, and a NaN is the greatest. It then spoils the scale.
  ROLLED for (int i = 0; i < count; ++i) bits =
      std::max(bits, read_as<int32_t>(x + i) & 0x7fffffff);
  return read_as<float>(&bits);
}

// Rounds a block of activations to int8, and returns their scale.
INLINE float round_block(int8_t* __restrict codes, const float* __restrict x, float peak) {
  const float factor = peak > 0x1p-100f ? 127 / peak : 0;
  ROLLED for (int i = 0; i < kBlock; ++i) {
    const float shifted = x[i] * factor + 0x1.8p23f;  // the nearest integer is in its low bits
    codes[i] = read_as<int32_t>(&shifted);
  }
  return peak / 127;
}

// Whether one instruction does `dot`. x86's takes unsigned codes, and Arm's takes signed ones.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true, kHasSdot = false;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasVnni = false, kHasSdot = true;
#else
constexpr bool kHasVnni = false, kHasSdot = false;
#endif

// Four bytes of inputs, for every lane of a dot product. Arm's instructions take them from lane 0,
// which spares a broadcast.
INLINE Ints load_inputs(const void* from) {
#if defined(__ARM_FEATURE_DOTPROD)
  using Four = int32_t __attribute__((may_alias));
  Ints inputs;
  asm("ldr %s0, %1" : "=w"(inputs) : "m"(*static_cast<const Four*>(from)));  // no intrinsic does
  return inputs;
#else
  return Ints{} + read_as<int32_t>(from);
#endif
}

// Signed ones, one for each lane.
INLINE Ints load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read_as<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(from)));
#else
  return __builtin_convertvector(read_as<SignedBytes>(from), Ints);
#endif
}

// The products of unsigned codes and signed inputs, added in pairs. Those must fit 16 bits.
INLINE Words pair_products(Bits codes, Ints inputs) {
#if defined(__AVX512F__)
  return (Words)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__)
  return (Words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
  const Words evens = (Words)((Bits)inputs << 8 & 0xff00ff00) >> 8, odds = (Words)inputs >> 8;
  return (Words)(codes & 0x00ff00ff) * evens + (Words)(codes >> 8 & 0x00ff00ff) * odds;
#endif
}

// Each lane's sum, times a factor that `factors` has in both halves of the lane.
INLINE Ints add_pairs(Words pairs, Words factors = Words{} + 1) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, (__m512i)factors);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)factors);
#elif defined(__SSE2__)
  return (Ints)_mm_madd_epi16((__m128i)pairs, (__m128i)factors);
#else
  return (((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16)) * ((Ints)factors >> 16);
#endif
}

// Adds the four products in each lane.
INLINE Ints dot(Ints sums, Bits codes, Ints inputs) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs, 0);
#else
  return sums + add_pairs(pair_products(codes, inputs));
#endif
}

// The codes of a panel for 32 inputs. Each plane has a quarter of their vectors.
template <int kBits>
struct CodeBlock {
  static constexpr int kPlanes = 4, kVectors = 2 * kBits / kPlanes;  // in each
  static constexpr int kBytes = kVectors * sizeof(Bits);

  const uint8_t* first;
  int64_t gap;

  INLINE const uint8_t* vector(int number) const {
    return first + number / kVectors * gap + number % kVectors * sizeof(Bits);
  }
};

// The codes of a vector of columns for four inputs. `add` gives the sums for code + kOffset.
// They are stored plus 128, as [four inputs][column][4].
struct Int8Codes {
  using Block = CodeBlock<8>;
  static constexpr int kOffset = kHasVnni ? 128 : 0;
  static constexpr bool kAddsPairs = false;
  using Bytes = int8_t __attribute__((vector_size(sizeof(Ints))));
  Bits codes;

  INLINE Int8Codes(Block block, int quad, int half)
      : codes(read_as<Bits>(block.vector(2 * quad + half))) {}

  INLINE Ints add(Ints sums, Ints inputs) const {
    if constexpr (kHasVnni) return dot(sums, codes, inputs);
    if constexpr (kHasSdot) return dot(sums, codes ^ 0x80808080, inputs);
    // The sum of a pair must fit 16 bits, so each sign moves from the code to its input.
    const Bytes own = (Bytes)(codes ^ 0x80808080), x = (Bytes)inputs;
#if defined(__AVX2__) && !defined(__AVX512F__)
    return dot(sums, (Bits)_mm256_abs_epi8((__m256i)own),
               (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)own));
#else
    using Unsigned = uint8_t __attribute__((vector_size(sizeof(Ints))));
    return dot(sums, (Bits)(own < 0 ? -(Unsigned)own : (Unsigned)own), (Ints)(own < 0 ? -x : x));
#endif
  }

  static int code(Block block, int i, int column) {
    return block.vector(i / 4 * 2 + column / kLanes)[column % kLanes * 4 + i % 4] - 128;
  }
};

// Stored plus 8, as [eight inputs][column][4], with the first four inputs in the low halves.
struct Int4Codes {
  using Block = CodeBlock<4>;
  static constexpr int kOffset = 8;
  static constexpr bool kAddsPairs = !kHasVnni && !kHasSdot;  // a whole block's fit 16 bits
  Bits codes;

  INLINE Int4Codes(Block block, int quad, int half)
      : codes(read_as<Bits>(block.vector(quad / 2 * 2 + half)) >> quad % 2 * 4 & 0x0f0f0f0f) {}

  INLINE Ints add(Ints sums, Ints inputs) const {
    return kAddsPairs ? (Ints)((Words)sums + pair_products(codes, inputs))
                      : dot(sums, codes, inputs);
  }

  static int code(Block block, int i, int column) {
    return (block.vector(i / 8 * 2 + column / kLanes)[column % kLanes * 4 + i % 4] >>
                i % 8 / 4 * 4 &
            15) -
           8;
  }
};
