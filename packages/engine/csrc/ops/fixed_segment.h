// Attention to one segment of a cache of 16-bit integers. Both products are exact.
//
// A query is rounded with one scale. So are its weights for the segment, once each has been
// multiplied by its value's scale.
#pragma once

#include "ops/fixed_cache.h"
#include "ops/segment.h"

class FixedSegment {
 public:
  using Cache = FixedCache;

  FixedSegment(const Cache& cache, const SegmentPlace& at)
      : size_(cache.head_size),
        value_size_(cache.value_size),
        values_start_(cache.values_start),
        base_(at.base) {
    for (int key = at.begin / kChunk * kChunk; key < at.end; key += kChunk) {
      const int own = key - base_;
      const int16_t* chunk = chunks_[own / kChunk] = cache.chunk(at.slot, at.head, key);
      for (int i = 0; i < kChunk; i += kLanes) {
        Cache::read_scales(key_scales_ + own + i, value_scales_ + own + i, chunk + i * size_);
      }
    }
  }

  // The codes fill the first half of `out`, and their scale follows.
  static void encode(float* out, const float* query, int size, float factor) {
    const HeadSize own(query, size);
    const float scale = fixed_scale(own.peak, own.norm, kMostNorm);
    int16_t* codes = reinterpret_cast<int16_t*>(out);
    store_rounded(codes, query, size, 1 / scale);
    out[size / 2] = scale * factor;
  }

  template <int Rows>
  NOINLINE void attend(const QueryTile& tile) const {
    alignas(kCacheLine) float scores[Rows][kSegment + kTileVectors * kLanes];
    alignas(kCacheLine) int16_t weights[Rows][kSegment];
    float peaks[Rows], scales[Rows];
    const int first = tile.begin / kChunk * kChunk - base_;
    const int end = round_up(tile.end, kChunk) - base_;
    for (int key = first; key < end; key += kTileVectors * kLanes) score(scores, tile, key, end);
    // Each pass ends in a long chain of scalars, which the next row's pass overlaps.
    for (int r = 0; r < Rows; ++r) {
      float *own = scores[r] + first, &scale = scales[r] = tile.queries[r * size_ + size_ / 2];
      if (tile.adjusts()) tile.adjust(r, own, base_ + first, end - first, std::exchange(scale, 1));
      peaks[r] = tile.softmax[r].mask(own, base_ + first, base_ + end);
    }
    for (int r = 0; r < Rows; ++r) {
      scales[r] = weigh(scores[r], peaks[r], scales[r], first, end, tile.softmax[r]);
    }
    for (int r = 0; r < Rows; ++r) {
      store_rounded(weights[r] + first, scores[r] + first, end - first, 1 / scales[r]);
    }
    int column = 0;
    for (; column + kTileVectors * kLanes <= value_size_; column += kTileVectors * kLanes) {
      mix<kTileVectors>(weights, scales, tile, first, end, column);
    }
    for (; column < value_size_; column += kLanes)
      mix<1>(weights, scales, tile, first, end, column);
  }

 private:
  // A query's weights add up to no more, so that their products with values fit 32 bits.
  static constexpr float kMostTotal = 0x1p31f / kLargestValue - kSegment;

  // Adds the products of `Steps` pairs.
  template <int Steps, int Rows, int Vectors, class Starts>
  INLINE static void accumulate(Ints (&sums)[Rows][Vectors], const Starts& rows, int first,
                                const int16_t* const (&vectors)[Vectors], int64_t offset,
                                Lookahead& ahead) {
    ahead.advance(Steps * Vectors * sizeof(Ints));
    UNROLL for (int i = 0; i < Steps; ++i, offset += 2 * kLanes) {
      Ints pairs[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) pairs[v] = read_as<Ints>(vectors[v] + offset);
      add_pair_products(sums, rows, first + i, pairs);
    }
  }

  // Here and below, keys are counted within the segment.
  template <int Rows, int Width>
  INLINE void score(float (&scores)[Rows][Width], const QueryTile& tile, int key, int end) const {
    const int16_t* keys[kTileVectors];
    int own[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      // Past the end there may be no block. Any keys will do there, since no one reads the scores.
      own[v] = key + v * kLanes < end ? key + v * kLanes : key;
      keys[v] = chunks_[own[v] / kChunk] + own[v] % kChunk * size_;
    }
    Ints sums[Rows][kTileVectors] = {};
    const int16_t* queries = reinterpret_cast<const int16_t*>(tile.queries);
    ROLLED for (int i = 0; i < size_; i += 8) {
      accumulate<4>(sums, RowStarts<Rows>(queries + i, 2 * size_), 0, keys, i * kLanes, tile.ahead);
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec scales = load(key_scales_ + own[v]);
      UNROLL for (int r = 0; r < Rows; ++r) {
        store(&scores[r][key + v * kLanes], to_float(sums[r][v]) * scales);
      }
    }
  }

  // Turns one query's scores, which lack its `scale`, into weights. Returns a scale for those.
  INLINE float weigh(float* scores, float peak, float scale, int first, int end,
                     Softmax& state) const {
    const float origin = peak == -kInfinity ? 0 : peak, to_binary = scale * 1.44269504f;
    Vec totals{}, scaled_totals{}, scaled_peaks{};
    for (int key = first; key < end; key += kLanes) {
      const Vec weight = rough_exp2((load(scores + key) - origin) * to_binary);
      const Vec scaled = weight * load(value_scales_ + key);
      store(scores + key, scaled);
      totals += weight;
      scaled_totals += scaled;
      scaled_peaks = max(scaled_peaks, scaled);
    }
    state.fold(peak * scale, sum_lanes(totals));
    return fixed_scale(max_lanes(scaled_peaks), sum_lanes(scaled_totals), kMostTotal);
  }

  // Adds the weighted values to `Vectors` vectors of every output.
  template <int Vectors, int Rows>
  INLINE void mix(const int16_t (&weights)[Rows][kSegment], const float* scales,
                  const QueryTile& tile, int first, int end, int column) const {
    Ints sums[Rows][Vectors] = {};
    ROLLED for (int key = first; key < end; key += kChunk) {
      const int16_t* own = chunks_[key / kChunk] + values_start_;
      const int16_t* values[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) values[v] = own + (column + v * kLanes) * kChunk;
      accumulate<kChunk / 2>(sums, weights, key / 2, values, 0, tile.ahead);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* output = tile.outputs + r * value_size_ + column + v * kLanes;
        tile.softmax[r].mix(output, to_float(sums[r][v]) * scales[r]);
      }
    }
  }

  const int size_, value_size_, values_start_, base_;
  const int16_t* chunks_[kSegment / kChunk];
  alignas(kCacheLine) float key_scales_[kSegment], value_scales_[kSegment];
};
