// Keys and values as 16-bit integers, with a scale for each key and each value.
#pragma once

#include <cmath>

#include "fixed_point.h"
#include "ops/kv_cache.h"

// Of the codes of a key or a query. By Cauchy and Schwarz, a score then fits 32 bits.
constexpr float kMostNorm = 46300;
constexpr float kLargestValue = 8191;

// The greatest size in one head, and its Euclidean norm, which is NaN if any of it is.
struct HeadSize {
  float peak, norm;

  HeadSize(const float* x, int size) {
    Vec peaks{}, squares{};
    for (int i = 0; i < size; i += kLanes) {
      peaks = max(peaks, abs(load(x + i)));
      squares = fma(load(x + i), load(x + i), squares);
    }
    peak = max_lanes(peaks), norm = std::sqrt(sum_lanes(squares));
  }

  bool fits_half() const { return peak <= 65504 && norm == norm; }
};

// A head's page is chunks of 16 positions. A chunk is its keys, as [vector of keys][pair of
// columns][key][2], and then its values, as [vector of columns][pair of keys][column][2].
//
// The scales take no room, so that a block is as large as one of floats. Each is an 8-bit float,
// kept in the lowest bits of the key's first 16 codes: its own in the even ones, and its value's in
// the odd ones.
struct FixedCache : KVCache<int16_t> {
  explicit FixedCache(const Arguments& args) : KVCache(args) {
    if (scales.data) throw std::invalid_argument("a cache of int16 has scales of its own");
  }

  int values_start = kChunk * head_size;  // in a chunk

  // What fp16 could not hold gets a NaN scale, and the code -32768, which nothing else has.
  void put(int slot, int head, int position, const float* key, const float* value) const {
    const HeadSize keys(key, head_size), values(value, value_size);
    const bool fits = keys.fits_half() && values.fits_half();
    const uint32_t of_key = fits ? at_least(fixed_scale(keys.peak, keys.norm, kMostNorm)) : kNaN;
    const uint32_t of_value = fits ? at_least(values.peak / kLargestValue) : 0;
    const float key_factor = 1 / scale_of(of_key), value_factor = 1 / scale_of(of_value);

    const int place = position % kChunk;
    int16_t* own = chunk(slot, head, position);
    int16_t* key_codes = own + place / kLanes * kLanes * head_size + place % kLanes * 2;
    int16_t* value_codes = own + values_start + place / 2 * 2 * kLanes + place % 2;
    for (int i = 0; i < head_size; i += kLanes) {
      int16_t codes[kLanes];
      if (i < 2 * kScaleBits) {  // the nearest code with the wanted low bit
        const Ints numbers = i + lane_numbers();
        const Bits scales = (numbers & 1) == 1 ? Bits{} + of_value : Bits{} + of_key;
        const Vec bits = to_float((Ints)(scales >> (Bits)(numbers >> 1) & 1));
        const Vec halved = (fits ? load(key + i) * key_factor - bits : Vec{}) * 0.5f;
        store_rounded(codes, (halved + 0x1.8p23f - 0x1.8p23f) * 2 + bits, 1);
      } else {
        store_rounded(codes, load(key + i), key_factor);
      }
      UNROLL for (int j = 0; j < kLanes; j += 2) {
        std::memcpy(key_codes + (i + j) * kLanes, codes + j, 2 * sizeof *codes);
      }
    }
    for (int i = 0; i < value_size; i += kLanes) {
      int16_t codes[kLanes];
      store_rounded(codes, load(value + i), value_factor);
      UNROLL for (int j = 0; j < kLanes; ++j) value_codes[i * kChunk + 2 * j] = codes[j];
    }
    if (!fits) *value_codes = INT16_MIN;
  }

  // Reads the scales of one vector of keys, and of their values.
  INLINE static void read_scales(float* of_keys, float* of_values, const int16_t* keys) {
    Bits both{};
    UNROLL for (int bit = 0; bit < kScaleBits; ++bit) {
      both |= (read_as<Bits>(keys + bit * 2 * kLanes) & 0x10001) << bit;
    }
    const Bits own = both & 0xffff;
    store(of_keys, select(own == kNaN, splat(NAN), (Vec)((own + kLeast) << kDropped)));
    store(of_values, (Vec)(((both >> 16) + kLeast) << kDropped));
  }

 private:
  // A scale is a float's exponent and the top three bits of its mantissa, counted from 2^-26.
  static constexpr int kScaleBits = 8, kDropped = 20;
  static constexpr uint32_t kLeast = (127 - 26) << 3, kNaN = 255;

  static uint32_t at_least(float scale) {
    return std::max((read_as<uint32_t>(&scale) >> kDropped) + 1, kLeast) - kLeast;
  }

  static float scale_of(uint32_t code) {
    const uint32_t bits = (code + kLeast) << kDropped;
    return read_as<float>(&bits);
  }
};
