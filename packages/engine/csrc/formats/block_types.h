// The block formats, MXFP4, NVFP4 and GGUF's types: how their codes and scales lie in a panel.
#pragma once

#include <type_traits>
#include <utility>

#include "formats/codes.h"
#include "formats/panels.h"

constexpr int kSpanBlocks = 8;  // a span is a super-group, or else up to so many blocks

// Without an instruction for `dot`, products are added up in 16 bits for as long as they fit.
constexpr bool kHasDot = kHasVnni || kHasSdot;

// Field `number` of the eight that each byte of `kBits` vectors holds. The first fields are the low
// bits of one vector each. The others fill the bits that are left, in order.
template <int kBits, class Vectors>
INLINE Bits bit_field(int number, Vectors vector) {
  auto mask = [](int from, int to) { return ((1u << to) - (1u << from)) * 0x01010101u; };
  if (number < kBits) return vector(number) & mask(0, kBits);
  constexpr int kSpare = std::max(8 - kBits, 1);
  const int first = (number - kBits) * kBits;
  Bits field{};
  UNROLL for (int v = 0; v < kBits; ++v) {
    const int from = std::max(v * kSpare - first, 0);
    const int to = std::min((v + 1) * kSpare - first, kBits);
    if (from < to) field |= vector(v) >> (kBits + first - v * kSpare) & mask(from, to);
  }
  return field;
}

// Twice the value of each E2M1 code, plus 12.
INLINE Bits from_e2m1(Bits codes) {
  using Bytes = int8_t __attribute__((vector_size(sizeof(Bits))));
  using Table = int8_t __attribute__((vector_size(16)));
  [[maybe_unused]] const Table table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, (__m128i)table),
                                   (__m512i)(Bytes)codes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table),
                                   (__m256i)(Bytes)codes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)(Bytes)codes);
#else
  const Bytes low = (Bytes)codes & 7, size = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
  return (Bits)((Bytes)codes > 7 ? 12 - size : 12 + size);
#endif
}

// Each type has codes of `kBits`, which are stored plus `kOffset`, and `kGroups` groups in a block.
// A panel's header has `kLeadBytes`, and then `kSpanBytes` for each span, which make an instance.
// A weight is code * scale * super - minimum * super_minimum.
template <int Width, int Offset, int Groups, class Scale>
struct BlockType {
  static constexpr int kBits = Width, kOffset = Offset, kGroups = Groups, kLeadBytes = 0;
  static constexpr bool kIsE2m1 = false, kHasMinimums = false;
  static constexpr bool kHasIntegerScales = std::is_same_v<Scale, Ints>;

  Scale scales[kSpanBlocks * Groups][2];
  Scale minimums[kSpanBlocks * Groups][2];  // integers are in pairs of groups, of 16 bits each
  PanelRow super{splat(1), splat(1)}, super_minimum = super;

  // The scale and the minimum of one column's group.
  std::pair<float, float> levels(int group, int column, bool has_minimum) const {
    const int half = column / kLanes, lane = column % kLanes;
    float scale = scales[group][half][lane], minimum = 0;
    if constexpr (kHasIntegerScales) {
      scale = int16_t(scales[group][half][lane]);
      if (has_minimum) minimum = int16_t(minimums[group / 2][half][lane] >> group % 2 * 16);
    } else if (has_minimum) {
      minimum = minimums[group][half][lane];
    }
    return {scale * super[column], minimum * super_minimum[column]};
  }

 protected:
  // Reads a row of floats for each group.
  template <class Read>
  INLINE static void read_rows(Vec (*out)[2], int blocks, Read row) {
    for (int g = 0; g < blocks * kGroups; ++g) {
      const PanelRow own = row(g);
      out[g][0] = own.low, out[g][1] = own.high;
    }
  }

  // Byte `number` of each lane, as a product takes it. `add_pairs` applies it at no cost.
  INLINE static Ints as_factor(Bits bytes, int number) {
    const Ints own = (Ints)(bytes << (24 - 8 * number)) >> 24;
    if (kHasDot) return own;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const Ints places = (lane_numbers() % 4 * 4 + number) * 0x00010001;
    if (kBits < 6)
      return (Ints)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)(places | ~0x7fff7fff));
    return (Ints)((Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)(places << 8)) >> 8);
#else
    return (Ints)((Bits)own << 16 | ((Bits)own & 0xffff));
#endif
  }
};

// Q4_0, Q5_0 and Q8_0: a row of fp16 for each block.
template <int Width>
struct HalfScaled : BlockType<Width, 1 << (Width - 1), 1, Vec> {
  static constexpr int kSpanBytes = kSpanBlocks * 2 * kPanel;

  INLINE HalfScaled(const uint8_t*, const uint8_t* at, int blocks) {
    auto row = [&](int g) { return decode_at<Half>(at + g * 2 * kPanel); };
    this->read_rows(this->scales, blocks, row);
  }
};

// A row of exponents for each block. The least, 2^-127, counts as 0.
struct Mxfp4 : BlockType<4, 12, 1, Vec> {
  static constexpr bool kIsE2m1 = true;
  static constexpr int kSpanBytes = kSpanBlocks * kPanel;

  INLINE Mxfp4(const uint8_t*, const uint8_t* at, int blocks) {
    auto powers = [](const uint8_t* from) { return (Vec)((Bits)load_bytes(from) << 24 >> 1); };
    read_rows(scales, blocks, [&](int g) {
      return PanelRow{powers(at + g * kPanel), powers(at + g * kPanel + kLanes)};
    });
    super = {splat(0.5f), splat(0.5f)};
  }
};

// A row of fp32 for the whole panel, and a row of e4m3 for each group.
struct Nvfp4 : BlockType<4, 12, 2, Vec> {
  static constexpr bool kIsE2m1 = true;
  static constexpr int kLeadBytes = sizeof(PanelRow), kSpanBytes = kSpanBlocks * 2 * kPanel;

  INLINE Nvfp4(const uint8_t* lead, const uint8_t* at, int blocks) {
    read_rows(scales, blocks, [&](int g) { return decode_at<Fp8>(at + g * kPanel); });
    const PanelRow own = decode_at<float>(lead);
    super = {own.low * 128, own.high * 128};  // for the 1/256 of `decode`, and doubled codes
  }
};

// Q4_K and Q5_K: rows of fp16 super-scales and super-minimums, and then three rows of 32 bits.
// Those hold four fields of 6 bits: scales 0 to 3 and 4 to 7, and minimums 0 2 1 3 and 4 6 5 7.
template <int Width>
struct WithMinimums : BlockType<Width, 0, 1, Ints> {
  static constexpr bool kHasMinimums = true;
  static constexpr int kSpanBytes = 16 * kPanel;

  INLINE WithMinimums(const uint8_t*, const uint8_t* at, int) {
    UNROLL for (int half = 0; half < 2; ++half) {
      auto row = [&](int v) INLINED {
        return read_as<Bits>(at + (1 + v) * sizeof(PanelRow) + half * sizeof(Bits));
      };
      const Bits fields[] = {bit_field<6>(0, row), bit_field<6>(1, row), bit_field<6>(2, row),
                             bit_field<6>(6, row)};
      UNROLL for (int g = 0; g < kSpanBlocks; ++g) {
        this->scales[g][half] = this->as_factor(fields[g / 4], g % 4);
      }
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        this->minimums[pair][half] = (Ints)(fields[2 + pair / 2] >> pair % 2 * 8 & 0x00ff00ff);
      }
    }
    this->super = decode_at<Half>(at), this->super_minimum = decode_at<Half>(at + 2 * kPanel);
  }
};

// A row of fp16 super-scales, and four rows of 32 bits, each with the int8 scales of four groups.
struct Q6K : BlockType<6, 32, 2, Ints> {
  static constexpr int kSpanBytes = 18 * kPanel;

  INLINE Q6K(const uint8_t*, const uint8_t* at, int) {
    UNROLL for (int g = 0; g < 2 * kSpanBlocks; ++g) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint8_t* own = at + 2 * kPanel + (g / 4 * 2 + half) * sizeof(Bits);
        scales[g][half] = as_factor(read_as<Bits>(own), g % 4);
      }
    }
    super = decode_at<Half>(at);
  }
};

// Rows of several types in one panel: rows of fp32 scales and minimums for each group.
struct MixedTypes : BlockType<8, 128, 2, Vec> {
  static constexpr bool kHasMinimums = true;
  static constexpr int kSpanBytes = kSpanBlocks * 4 * sizeof(PanelRow);

  INLINE MixedTypes(const uint8_t*, const uint8_t* at, int blocks) {
    auto row = [&](int number) { return decode_at<float>(at + number * sizeof(PanelRow)); };
    read_rows(scales, blocks, [&](int g) { return row(2 * g); });
    read_rows(minimums, blocks, [&](int g) { return row(2 * g + 1); });
  }
};
