// What attention's kinds of arithmetic share: queries meet keys a tile and a segment at a time.
#pragma once

#include <algorithm>

#include "ops/kv_cache.h"
#include "vec_math.h"

constexpr int kSegment = 256;
// The register tile of both products: queries by vectors of keys, or by vectors of outputs.
constexpr int kTileQueries = 6, kTileVectors = kRegisters / 8;

// A query's softmax so far, and how the current segment is weighed against it.
struct Softmax {
  int first_key, last_key;  // as the shard numbers them; there may be none
  float peak = -kInfinity, total = 0;
  float old_share = 1, new_share = 0;

  // Gives the keys that it does not see a score of minus infinity. Returns the highest score.
  INLINE float mask(float* scores, int first, int end) const {
    const int count = round_up(end - first, kLanes);
    auto hide = [&, lowest = first_key, highest = last_key](int i) INLINED {
      const Ints keys = first + i + lane_numbers();
      const Ints is_seen = (keys >= lowest) & (keys <= highest);
      store(scores + i, select(is_seen, load(scores + i), splat(-kInfinity)));
    };
    for (int i = 0; i < count && first + i < first_key; i += kLanes) hide(i);
    for (int i = count; i > 0 && first + i - 1 > last_key; i -= kLanes) hide(i - kLanes);
    Vec early = load(scores), late = load(scores + count - kLanes);
    for (int i = kLanes; i + kLanes < count; i += 2 * kLanes) {
      early = max(early, load(scores + i)), late = max(late, load(scores + i + kLanes));
    }
    return max_lanes(max(early, late));
  }

  // Takes in a segment, by its highest score and the sum of exp(score - that).
  INLINE void fold(float own_peak, float own_total) {
    const float lesser = own_peak == -kInfinity ? 0 : exp_one(-__builtin_fabsf(own_peak - peak));
    old_share = own_peak > peak ? lesser : 1;
    new_share = own_peak > peak ? 1 : lesser;
    total = total * old_share + own_total * new_share;
    peak = std::max(peak, own_peak);
  }

  // Takes in one vector of that segment's weighted values.
  INLINE void mix(float* output, Vec own) const {
    store(output, load(output) * old_share + own * new_share);
  }
};

// One KV head's keys from `base` on. A task's queries see some from `begin` to `end`.
struct SegmentPlace {
  int slot, head;
  int base, begin, end;

  bool empty() const { return begin >= end; }
};

// Fetches a segment while the one before it is in use, at the rate at which that is read. Memory
// gives far more to a core that reads in several places at once.
class Lookahead {
 public:
  // The segment before is read so many times.
  template <class Element>
  Lookahead(const KVCache<Element>& cache, const SegmentPlace& at, int passes)
      : chunk_bytes_(kChunk * cache.entry_size() * sizeof(Element)),
        cost_(passes * kStreams * kCacheLine) {
    for (int key = at.begin / kChunk * kChunk; key < at.end && !at.empty(); key += kChunk) {
      chunks_[count_++] = reinterpret_cast<const uint8_t*>(cache.chunk(at.slot, at.head, key));
    }
    for (int i = count_; i % kStreams; ++i) chunks_[i] = chunks_[i - 1];
  }

  // Says that so many bytes have been read.
  INLINE void advance(int bytes) {
    for (due_ += bytes; due_ >= cost_ && next_ < count_; due_ -= cost_) step();
  }

  void finish() {
    while (next_ < count_) step();
  }

 private:
  static constexpr int kStreams = 4;

  INLINE void step() {
    UNROLL for (int i = 0; i < kStreams; ++i)
        __builtin_prefetch(chunks_[next_ + i] + offset_, 0, 2);
    if ((offset_ += kCacheLine) >= chunk_bytes_) offset_ = 0, next_ += kStreams;
  }

  const uint8_t* chunks_[kSegment / kChunk];
  const int chunk_bytes_, cost_;
  int count_ = 0, next_ = 0, offset_ = 0, due_ = 0;
};

// What one query adds to its scores, by how far their keys are from it.
struct PositionBias {
  const float* centre;  // of its head's row of the table, which has `reach` more on each side
  int reach;
  int offset, step;  // a key of the shard is at key * step + offset from the query

  INLINE Vec of_keys(int key) const {
    const int first = key * step + offset, last = first + (kLanes - 1) * step;
    if (last <= -reach || first >= reach) return splat(centre[first < 0 ? -reach : reach]);
    if (step == 1 && first >= -reach && last <= reach) return load(centre + first);
    Vec own;
    for (int i = 0; i < kLanes; ++i) own[i] = centre[std::clamp(first + i * step, -reach, reach)];
    return own;
  }
};

// Up to kTileQueries queries, and the keys of the segment that any of them sees.
struct QueryTile {
  int begin, end;
  const float* queries;        // [rows][head_size], as the segment's class has encoded them
  float* outputs;              // [rows][value_size]
  Softmax* softmax;            // [rows]
  float soft_cap;              // 0 is none
  const PositionBias* biases;  // [rows]; may be null
  Lookahead& ahead;

  bool adjusts() const { return soft_cap || biases; }

  // Multiplies one query's scores from the key `first` on by `scale`, caps them, and adds its bias.
  INLINE void adjust(int row, float* scores, int first, int count, float scale) const {
    for (int i = 0; i < count; i += kLanes) {
      Vec score = load(scores + i) * scale;
      if (soft_cap) score = soft_capped(score, soft_cap);
      store(scores + i, biases ? score + biases[row].of_keys(first + i) : score);
    }
  }
};
