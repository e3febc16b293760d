// Attention to one segment of a cache of floats, in fp32.
#pragma once

#include "ops/kv_cache.h"
#include "ops/segment.h"

template <class Element>
class FloatSegment {
 public:
  using Cache = KVCache<Element>;

  FloatSegment(const Cache& cache, const SegmentPlace& place) : cache_(cache), at_(place) {}

  static void encode(float* out, const float* query, int size, float factor) {
    scale_to(out, query, size, factor);
  }

  template <int Rows>
  NOINLINE void attend(const QueryTile& tile) const {
    alignas(kCacheLine) float scores[Rows][kSegment + kTileVectors * kLanes];
    const int first = tile.begin / kLanes * kLanes;
    for (int key = first; key < tile.end; key += kTileVectors * kLanes) score(scores, tile, key);
    for (int r = 0; r < Rows; ++r) {
      float* own = scores[r] + first - at_.base;
      if (tile.adjusts()) tile.adjust(r, own, first, tile.end - first, 1);
      weigh(own, first, tile.end, tile.softmax[r]);
    }
    int column = 0;
    for (; column + kTileVectors * kLanes <= cache_.value_size; column += kTileVectors * kLanes) {
      mix<kTileVectors>(scores, tile, column);
    }
    for (; column < cache_.value_size; column += kLanes) mix<1>(scores, tile, column);
  }

 private:
  // sums[r][v] += scalars[r][i] * vectors[v][i * step], for each i < count in order.
  template <int Rows, int Vectors>
  INLINE static void accumulate(Vec (&sums)[Rows][Vectors], const float* scalars,
                                int64_t scalar_stride, const Element* const (&vectors)[Vectors],
                                int64_t step, int count) {
    for (int i = 0; i < count; ++i) {
      Vec loaded[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = load(vectors[v] + i * step);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec scalar = splat(scalars[r * scalar_stride + i]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(scalar, loaded[v], sums[r][v]);
      }
    }
  }

  template <int Rows, int Width>
  INLINE void score(float (&scores)[Rows][Width], const QueryTile& tile, int key) const {
    const Element* keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      // Past the end there may be no block. Any keys will do there, since no one reads the scores.
      const int own = key + v * kLanes;
      keys[v] = v == 0 || own < tile.end ? cache_.key(at_.slot, at_.head, own) : keys[0];
    }
    Vec sums[Rows][kTileVectors] = {};
    const int size = cache_.head_size;
    accumulate(sums, tile.queries, size, keys, cache_.block_size, size);
    tile.ahead.advance(kTileVectors * kLanes * size * sizeof(Element));
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        store(&scores[r][key - at_.base + v * kLanes], sums[r][v]);
      }
    }
  }

  // Turns one query's scores into weights.
  INLINE static void weigh(float* scores, int first, int end, Softmax& state) {
    const float peak = state.mask(scores, first, end);
    Vec totals{};
    for (int i = 0; i < end - first; i += kLanes) {
      const Vec weight = exp(load(scores + i) - (peak == -kInfinity ? 0 : peak));
      store(scores + i, weight);
      totals += weight;
    }
    state.fold(peak, sum_lanes(totals));
  }

  // Adds the weighted values to `Vectors` vectors of every output.
  template <int Vectors, int Rows, int Width>
  INLINE void mix(const float (&weights)[Rows][Width], const QueryTile& tile, int column) const {
    Vec sums[Rows][Vectors] = {};
    const int size = cache_.value_size;
    for (int key = tile.begin; key < tile.end;) {
      const int count = std::min(tile.end - key, cache_.block_size - key % cache_.block_size);
      const Element* value = cache_.value(at_.slot, at_.head, key) + column;
      const Element* values[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) values[v] = value + v * kLanes;
      accumulate(sums, &weights[0][key - at_.base], Width, values, size, count);
      key += count;
    }
    tile.ahead.advance((tile.end - tile.begin) * Vectors * kLanes * sizeof(Element));
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        tile.softmax[r].mix(tile.outputs + r * size + column + v * kLanes, sums[r][v]);
      }
    }
  }

  const Cache& cache_;
  const SegmentPlace at_;
};
