// Attention in latent space. All heads share one entry for each token: its latent, which is both
// key and value, and then its rotary key.
#include "op.h"
#include "ops/kv_cache.h"
#include "vec_math.h"

namespace {

template <class Element>
struct LatentCache {
  Matrix<Element> blocks;
  Matrix<const int32_t> tables;
  Matrix<const float> rotary;
  const int32_t *positions, *token_slots;
  int size, latent, block_size;
  Shard shard;

  explicit LatentCache(const Arguments& args)
      : blocks(args["blocks"]),
        tables(args["block_table"]),
        rotary(args["rotary"]),
        positions(args["positions"]),
        token_slots(args["token_slots"]),
        size(args["head_size"]),
        latent(args["latent"]),
        block_size(args["block_size"]),
        shard(args) {}

  // `key` is a position as the shard numbers it.
  Element* entry(int slot, int key) const {
    return blocks[tables[slot][key / block_size]] + key % block_size * size;
  }

  // A key or a query. The rotation's pairs are neighbours in `pairs`, and halves apart in `out`.
  void join(float* out, int step, const float* own, const float* pairs, int position) const {
    const int half = (size - latent) / 2;
    for (int i = 0; i < latent; ++i) out[i * step] = own[i];
    for (int i = 0; i < half; ++i) {
      const float cos = rotary[position][i], sin = rotary[position][half + i];
      out[(latent + i) * step] = pairs[2 * i] * cos - pairs[2 * i + 1] * sin;
      out[(latent + half + i) * step] = pairs[2 * i + 1] * cos + pairs[2 * i] * sin;
    }
  }
};

template <class Element>
struct StoreLatent : Op {
  using Op::Op;
  Matrix<const float> latents = args["latents"], keys = args["keys"];
  LatentCache<Element> cache{args};

  int tasks(int rows) const override { return rows; }
  size_t scratch_size() const override { return cache.size; }

  void run(Task& task) const override {
    const int row = task.index, slot = cache.token_slots[row], position = cache.positions[row];
    if (slot < 0 || !cache.shard.keeps(position)) return;
    cache.join(task.scratch, 1, latents[row], keys[row], position);
    Element* entry = cache.entry(slot, cache.shard.kept_before(position));
    for (int i = 0; i < cache.size; i += kLanes) store(entry + i, load(task.scratch + i));
  }
};

// A task is one token, with a head in each lane. So nothing else in the batch can change its bits.
template <class Element>
struct LatentAttention : Op {
  using Op::Op;
  Matrix<float> out = args["out"];
  Matrix<float> log_sums = args["log_sums"];      // may be null
  Matrix<const int32_t> chosen = args["chosen"];  // each row's positions; null is all
  Matrix<const float> absorbed = args["absorbed"], queries = args["queries"];
  int heads = args["heads"];
  float scale = args["scale"];
  LatentCache<Element> cache{args};

  static constexpr int kKeys = kRegisters / 2;
  int groups = ceil_div(heads, kLanes);

  int tasks(int rows) const override { return rows * groups; }
  size_t scratch_size() const override { return cache.size * (2 * kLanes + kKeys); }

  void run(Task& task) const override {
    const int row = task.index / groups, first = task.index % groups * kLanes;
    const int slot = cache.token_slots[row], position = cache.positions[row];
    if (slot < 0) return;
    const int size = cache.size, latent = cache.latent, count = std::min(kLanes, heads - first);
    float *query = task.scratch, *sums = query + size * kLanes, *keys = sums + size * kLanes;
    std::fill(query, keys, 0.f);
    for (int lane = 0, head = first; lane < count; ++lane, ++head) {
      const float* pairs = queries[row] + (head + 1) * (queries.columns / heads) - (size - latent);
      cache.join(query + lane, kLanes, absorbed[row] + head * latent, pairs, position);
    }
    Vec peak = splat(-kInfinity), total{};
    const int kept = cache.shard.kept_before(position + 1);
    const int end = chosen.data ? std::min(kept, chosen.columns) : kept;
    for (int base = 0; base < end; base += kKeys) {
      for (int k = 0; k < kKeys; ++k) {  // past the end, the last key again, with no weight
        const int key = std::min(base + k, end - 1);
        const Element* entry = cache.entry(slot, chosen.data ? chosen[row][key] : key);
        for (int i = 0; i < size; i += kLanes)
          store(keys + i * kKeys + k * kLanes, load(entry + i));
      }
      fold(sums, peak, total, query, keys, end - base);
    }
    if (end == 0) total = splat(1);
    if (log_sums.data) store_some(log_sums[row] + first, count, peak + log(total));
    for (int i = 0; i < latent; ++i) {
      const Vec mean = load(sums + i * kLanes) / total;
      for (int lane = 0; lane < count; ++lane) out[row][(first + lane) * latent + i] = mean[lane];
    }
  }

  // `keys` is [vector of columns][key][lane], so that a column's keys are at fixed distances.
  void fold(float* sums, Vec& peak, Vec& total, const float* query, const float* keys,
            int seen) const {
    auto column = [&](int i) { return keys + i / kLanes * kLanes * kKeys + i % kLanes; };
    Vec scores[kKeys] = {}, next = peak;
    for (int i = 0; i < cache.size; ++i) {
      const Vec q = load(query + i * kLanes);
      UNROLL for (int k = 0; k < kKeys; ++k) {
        scores[k] = fma(splat(column(i)[k * kLanes]), q, scores[k]);
      }
    }
    UNROLL for (int k = 0; k < kKeys; ++k) next = max(next, scores[k] *= scale);
    const Vec kept = exp(peak - next);
    total *= kept;
    peak = next;
    UNROLL for (int k = 0; k < kKeys; ++k) {
      total += scores[k] = k < seen ? exp(scores[k] - peak) : Vec{};
    }
    for (int i = 0; i < cache.latent; ++i) {
      Vec sum = load(sums + i * kLanes) * kept;
      UNROLL for (int k = 0; k < kKeys; ++k) sum =
          fma(splat(column(i)[k * kLanes]), scores[k], sum);
      store(sums + i * kLanes, sum);
    }
  }
};

const Registration store_latent_op("store_latent", [](const Arguments& args) {
  return make_op_for<StoreLatent, float, Half, Fp8>(args, "blocks");
});
const Registration latent_attention_op("latent_attention", [](const Arguments& args) {
  return make_op_for<LatentAttention, float, Half, Fp8>(args, "blocks");
});

}  // namespace
