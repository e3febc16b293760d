// The indexer of sparse attention: it keeps a key for each token, and chooses the best positions.
#include <functional>

#include "op.h"
#include "ops/kv_cache.h"

namespace {

// A block is chunks of keys. A chunk is [column][key], so that neighbours' scores make a vector.
template <class Element>
struct IndexKeys {
  Matrix<Element> blocks;
  Matrix<const int32_t> tables;
  Matrix<const float> rotary;
  const int32_t *positions, *token_slots;
  int size, block_size;
  bool is_interleaved;

  explicit IndexKeys(const Arguments& args)
      : blocks(args["blocks"]),
        tables(args["block_table"]),
        rotary(args["rotary"]),
        positions(args["positions"]),
        token_slots(args["token_slots"]),
        size(args["key_size"]),
        block_size(args["block_size"]),
        is_interleaved(args["is_interleaved"]) {}

  Element* chunk(int slot, int position) const {
    const int before = position % block_size / kChunk * kChunk;
    return blocks[tables[slot][position / block_size]] + before * size;
  }

  // Rotates a key, or one head of a query.
  void turn(float* out, const float* head, int position) const {
    const int half = rotary.columns / 2;
    std::copy_n(head, size, out);
    for (int i = 0; i < half; ++i) {
      const int a = is_interleaved ? 2 * i : i, b = is_interleaved ? a + 1 : a + half;
      const float cos = rotary[position][i], sin = rotary[position][half + i];
      out[a] = head[a] * cos - head[b] * sin;
      out[b] = head[b] * cos + head[a] * sin;
    }
  }
};

template <class Element>
struct StoreIndexKeys : Op {
  using Op::Op;
  Matrix<const float> keys = args["keys"];
  IndexKeys<Element> cache{args};

  int tasks(int rows) const override { return rows; }
  size_t scratch_size() const override { return cache.size; }

  void run(Task& task) const override {
    const int row = task.index, slot = cache.token_slots[row], position = cache.positions[row];
    if (slot < 0) return;
    cache.turn(task.scratch, keys[row], position);
    Element* key = cache.chunk(slot, position) + position % kChunk;
    for_vectors(cache.size, [&](int i, int count) INLINED {
      Element lanes[kLanes];
      store(lanes, load_some(task.scratch + i, count));
      for (int lane = 0; lane < count; ++lane) key[(i + lane) * kChunk] = lanes[lane];
    });
  }
};

// A score above its position, as one number. No two are equal, so the greatest few are the same
// however the work is cut.
using Candidate = int64_t;
constexpr Candidate kNoCandidate = std::numeric_limits<Candidate>::min();

inline Candidate candidate_of(float score, int position) {
  score = score == score ? score + 0.f : kInfinity;  // the sum turns -0 into 0
  const int32_t bits = read_as<int32_t>(&score);
  return (bits < 0 ? bits ^ INT32_MAX : bits) * (int64_t{1} << 32) + (INT32_MAX - position);
}

// Keeps the greatest `count` of the candidates that it is offered, in room for twice as many.
class BestCandidates {
 public:
  BestCandidates(float* room, int count)
      : kept_(reinterpret_cast<Candidate*>(room)), count_(count) {}

  static size_t floats(int count) { return 2 * size_t(count) * sizeof(Candidate) / sizeof(float); }

  void offer(Candidate candidate) {
    if (candidate <= floor_) return;
    kept_[size_++] = candidate;
    if (size_ == 2 * count_) prune();
  }

  void write_candidates(Candidate* out) {
    prune();
    std::fill(std::copy_n(kept_, size_, out), out + count_, kNoCandidate);
  }

  // It must have been offered `count` or more.
  void write_positions(int32_t* out) {
    prune();
    for (int i = 0; i < count_; ++i) out[i] = INT32_MAX - int32_t(kept_[i] & INT32_MAX);
    std::sort(out, out + count_);
  }

 private:
  void prune() {
    if (size_ <= count_) return;
    std::nth_element(kept_, kept_ + count_, kept_ + size_, std::greater<>());
    floor_ = kept_[size_ = count_];
  }

  Candidate *kept_, floor_ = kNoCandidate;
  int count_, size_ = 0;
};

// With few rows, threads share a context: each finds the best of one part, and those are merged.
struct ChoiceOp : Op {
  using Op::Op;
  Matrix<int32_t> chosen = args["chosen"];
  Matrix<Candidate> candidates = args["candidates"];  // a row for each part of each row
  const int32_t *positions = args["positions"], *token_slots = args["token_slots"];
  int count = args["count"];

  int parts(int rows) const { return std::max(candidates.rows / rows, 1); }
};

template <class Element>
struct ChoosePositions : ChoiceOp {
  using ChoiceOp::ChoiceOp;
  Matrix<const float> queries = args["queries"], weights = args["weights"];
  IndexKeys<Element> cache{args};

  // A tile's products stay in registers.
  static constexpr int kVectors = kChunk / kLanes, kHeads = kRegisters / 2 / kVectors;
  int heads = weights.columns, size = cache.size;

  int tasks(int rows) const override { return rows * parts(rows); }
  size_t scratch_size() const override {
    return BestCandidates::floats(count) + (kChunk + heads) * size;
  }

  void run(Task& task) const override {
    const int shares = parts(task.rows), row = task.index / shares, part = task.index % shares;
    const int slot = token_slots[row], end = positions[row] + 1;
    if (slot < 0) return;
    if (end <= count) {
      for (int i = 0; part == 0 && i < count; ++i) chosen[row][i] = i < end ? i : -1;
      return;
    }
    float *keys = task.scratch + BestCandidates::floats(count), *query = keys + kChunk * size;
    for (int i = 0; i < heads * size; i += size) cache.turn(query + i, queries[row] + i, end - 1);
    BestCandidates best(task.scratch, count);
    const int span = round_up(ceil_div(end, shares), kChunk);
    for (int base = part * span; base < std::min(end, (part + 1) * span); base += kChunk) {
      const Element* chunk = cache.chunk(slot, base);
      for (int i = 0; i < kChunk * size; i += kLanes) store(keys + i, load(chunk + i));
      float scores[kChunk] = {};
      for (int head = 0; head < heads; head += kHeads) {
        with_constant<kHeads>(heads - head, [&](auto some) INLINED {
          add_heads<decltype(some)::value>(scores, keys, query + head * size, weights[row] + head);
        });
      }
      for (int i = 0; i < std::min(kChunk, end - base); ++i) {
        best.offer(candidate_of(scores[i], base + i));
      }
    }
    if (shares == 1) return best.write_positions(chosen[row]);
    best.write_candidates(candidates[task.index]);
  }

  template <int Heads>
  INLINE void add_heads(float* scores, const float* keys, const float* query,
                        const float* weight) const {
    Vec products[Heads][kVectors] = {};
    for (int i = 0; i < size; ++i) {
      UNROLL for (int h = 0; h < Heads; ++h) {
        const Vec q = splat(query[h * size + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          products[h][v] = fma(load(keys + i * kChunk + v * kLanes), q, products[h][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec sum = load(scores + v * kLanes);
      UNROLL for (int h = 0; h < Heads; ++h) {
        sum = fma(max(Vec{}, products[h][v]), splat(weight[h]), sum);
      }
      store(scores + v * kLanes, sum);
    }
  }
};

struct MergeChoices : ChoiceOp {
  using ChoiceOp::ChoiceOp;

  int tasks(int rows) const override { return parts(rows) > 1 ? rows : 0; }
  size_t scratch_size() const override { return BestCandidates::floats(count); }

  void run(Task& task) const override {
    const int row = task.index, shares = parts(task.rows);
    if (token_slots[row] < 0 || positions[row] < count) return;
    BestCandidates best(task.scratch, count);
    for (int part = row * shares; part < (row + 1) * shares; ++part) {
      for (int i = 0; i < count; ++i) best.offer(candidates[part][i]);
    }
    best.write_positions(chosen[row]);
  }
};

const Registration store_index_keys_op("store_index_keys", [](const Arguments& args) {
  return make_op_for<StoreIndexKeys, float, Half, Fp8>(args, "blocks");
});
const Registration choose_positions_op("choose_positions", [](const Arguments& args) {
  return make_op_for<ChoosePositions, float, Half, Fp8>(args, "blocks");
});
const Registration merge_choices_op("merge_choices", make_op<MergeChoices>);

}  // namespace
