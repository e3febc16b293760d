// Per-head norms and the rotary embedding, fused with the write to the KV cache.
#include "op.h"
#include "ops/kv_cache.h"
#include "ops/norm.h"

namespace {

template <class Element>
struct RotateAndStore : RowOp {
  using RowOp::RowOp;
  Matrix<float> qkv = args["qkv"];
  const int32_t *positions = args["positions"], *token_slots = args["token_slots"];
  Matrix<const float> rotary = args["rotary"];  // [position][cosines, sines]; may be null
  const float *query_norm = args["query_norm"], *key_norm = args["key_norm"];
  float eps = args["eps"];
  int heads = args["heads"];
  KVCache<Element> cache{args};

  void run_row(int row) const override {
    const int size = cache.head_size, position = positions[row], slot = token_slots[row];
    if (slot < 0) return;
    for (int head = 0; head < heads; ++head) rotate(qkv[row] + head * size, query_norm, position);
    for (int head = 0; head < cache.kv_heads; ++head) {
      float* key = qkv[row] + (heads + head) * size;
      const float* value = key + cache.kv_heads * size;
      rotate(key, key_norm, position);
      Element* cached_key = cache.key(slot, head, position);
      Element* cached_value = cache.value(slot, head, position);
      const int step = cache.block_size;
      for (int i = 0; i < size; i += kLanes) {
        Element lanes[kLanes];
        store(lanes, load(key + i));
        for (int lane = 0; lane < kLanes; ++lane) cached_key[(i + lane) * step] = lanes[lane];
        store(cached_value + i, load(value + i));
      }
    }
  }

  void rotate(float* head, const float* norm, int position) const {
    if (norm) normalize(head, head, cache.head_size, norm, nullptr, eps);
    if (!rotary.data) return;
    const int half = rotary.columns / 2;
    for (int i = 0; i < half; i += kLanes) {
      int count = half - i;
      Vec cos = load_some(rotary[position] + i, count);
      Vec sin = load_some(rotary[position] + half + i, count);
      Vec a = load_some(head + i, count), b = load_some(head + half + i, count);
      store_some(head + i, count, a * cos - b * sin);
      store_some(head + half + i, count, b * cos + a * sin);
    }
  }
};

const Registration rotate_and_store_op("rotate_and_store", [](const Arguments& args) {
  return make_op_for<RotateAndStore, float, Half>(args, "blocks");
});

}  // namespace
