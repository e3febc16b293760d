// A tile of a recurrent state, which stays in the first-level cache while a step's tokens pass.
#pragma once

#include "op.h"

constexpr int kGrain = 128;  // floats that are sure to be contiguous: see states.py
constexpr int kLineFloats = kCacheLine / sizeof(float);

// A sequence's state and log, in pages of the pool.
struct PagedFloats {
  Matrix<float> memory;
  const int32_t* pages;

  // Calls `body` with each contiguous run of these floats, how many precede it, and its length.
  template <class Body>
  INLINE void for_runs(int first, int count, Body body) const {
    int page = first / memory.columns, within = first % memory.columns;
    for (int done = 0, size; done < count; done += size, within = 0) {
      size = std::min(count - done, memory.columns - within);
      body(memory[pages[page++]] + within, done, size);
    }
  }

  void read(float* to, int first, int count) const {
    for_runs(first, count, [&](float* at, int done, int n) { std::copy_n(at, n, to + done); });
  }

  void write(const float* from, int first, int count) const {
    for_runs(first, count, [&](float* at, int done, int n) { std::copy_n(from + done, n, at); });
  }

  void list_grains(float** grains, int first, int count) const {
    for_runs(first, count, [&](float* at, int, int n) {
      for (int i = 0; i < n; i += kGrain) *grains++ = at + i;
    });
  }
};

// Asks for the next tile's grains at a steady rate, so that memory is busy during all of this one.
struct GrainPrefetch {
  float *const *next = nullptr, *const *end = nullptr;
  int period = 1, wait = 1;  // in calls of `step`

  INLINE void step() {
    if (next == end || --wait) return;
    UNROLL for (int i = 0; i < kGrain; i += kLineFloats) __builtin_prefetch(*next + i);
    ++next, wait = period;
  }
};

// Some adjacent columns of one head, each `depth` deep. In the pool they lie as [depth, width],
// whatever the instruction set. Here each row is padded to `Width`.
template <int Width>
struct StateTile {
  static constexpr int kRowsPerGrain = kGrain / Width;

  int head, first, width, depth;  // `first` counts the columns of all heads
  float** grains;                 // where its rows are: in the pool, or in a thread's scratch
  mutable GrainPrefetch ahead{};

  INLINE float* row(int i) const { return grains[i / kRowsPerGrain] + i % kRowsPerGrain * Width; }

  // Calls `body` with each row's number, its floats, and a small constant by which to split a sum.
  template <class Body>
  INLINE void for_rows(Body body) const {
    const int rows = depth;
    float* const* own = grains;
    GrainPrefetch prefetch = ahead;
    int i = 0;
    for (; i + kRowsPerGrain <= rows; i += kRowsPerGrain) {
      prefetch.step();
      float* grain = *own++;
      UNROLL for (int r = 0; r < kRowsPerGrain; ++r) body(i + r, grain + r * Width, r);
    }
    for (; i < rows; ++i) body(i, row(i), 0);
    ahead = prefetch;
  }

  void clear() const {
    for (int i = 0; i < depth; ++i) std::fill_n(row(i), Width, 0);
  }

  void read(const PagedFloats& state, int offset) const {
    if (width < Width) clear();
    for_pieces([&](float* own, int at, int count) { state.read(own, offset + at, count); });
  }

  void write(const PagedFloats& state, int offset) const {
    for_pieces([&](float* own, int at, int count) { state.write(own, offset + at, count); });
  }

 private:
  template <class Body>
  INLINE void for_pieces(Body body) const {
    const int rows = width < Width ? 1 : kRowsPerGrain;
    for (int i = 0; i < depth; i += rows) {
      body(row(i), first * depth + i * width, std::min(rows, depth - i) * width);
    }
  }
};

// One row of a narrow tile, in registers.
struct Strip {
  static constexpr int kWidth = 32, kVectors = kWidth / kLanes;
  Vec vectors[kVectors];

  Strip() = default;
  // GCC would copy it through memory in halves of vectors, and each load would then wait for those.
  INLINE Strip(const Strip& other) {
    UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = other.vectors[v];
  }

  INLINE Vec& operator[](int v) { return vectors[v]; }
  INLINE Vec operator[](int v) const { return vectors[v]; }

  // The strip whose vector v is `make(v)`.
  template <class Make>
  static INLINE Strip of(Make make) {
    Strip strip;
    UNROLL for (int v = 0; v < kVectors; ++v) strip[v] = make(v);
    return strip;
  }

  static INLINE Strip all(float x) {
    return of([&](int) INLINED { return splat(x); });
  }

  // The columns beyond `width` are 0.
  static INLINE Strip from(const float* row, int width) {
    if (width == kWidth) return of([&](int v) INLINED { return load(row + v * kLanes); });
    float padded[kWidth] = {};
    std::copy_n(row, width, padded);
    return of([&](int v) INLINED { return load(padded + v * kLanes); });
  }

  INLINE void put(float* row, int width) const {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      store_some(row + v * kLanes, width - v * kLanes, vectors[v]);
    }
  }
};

using NarrowTile = StateTile<Strip::kWidth>;

// Returns the sum over a tile's rows of `weights[i] * value(i)(floats, v)`, for each vector v. It
// keeps at least `Sums` vectors of partial sums, so that no addition waits for the last.
template <int Sums, class Value>
INLINE Strip weighted_sum(const NarrowTile& tile, const float* weights, Value value) {
  constexpr int kWays = std::max(1, Sums / Strip::kVectors);
  Strip sums[kWays] = {};
  tile.for_rows([&](int i, float* row, int way) INLINED {
    const Vec weight = splat(weights[i]);
    const auto of_vector = value(i);
    UNROLL for (int v = 0; v < Strip::kVectors; ++v) {
      sums[way % kWays][v] = fma(weight, of_vector(row + v * kLanes, v), sums[way % kWays][v]);
    }
  });
  return Strip::of([&](int v) INLINED {
    UNROLL for (int way = 1; way < kWays; ++way) sums[0][v] += sums[way][v];
    return sums[0][v];
  });
}

// Sets S to `decay * S + key ⊗ value`, and returns `query @ S`. `decay(i)` is a row's strip.
template <class Decay>
INLINE Strip update_tile(const NarrowTile& tile, Decay decay, const float* key, Strip value,
                         const float* query) {
  return weighted_sum<4>(tile, query, [&](int i) INLINED {
    return [&, own = decay(i), factor = splat(key[i])](float* at, int v) INLINED {
      const Vec next = fma(own[v], load(at), factor * value[v]);
      store(at, next);
      return next;
    };
  });
}
