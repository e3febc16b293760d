// Per-head norms and the rotary embedding, fused with the write to the KV cache.
#include "op.h"
#include "ops/fixed_cache.h"
#include "ops/norm.h"

namespace {

template <class Element>
struct RotateAndStore : Op {
  using Op::Op;
  Matrix<float> qkv = args["qkv"];
  const int32_t *positions = args["positions"], *token_slots = args["token_slots"];
  Matrix<const float> rotary = args["rotary"];  // [position][cosines, sines]; may be null
  Matrix<const float> angles = args["angles"];  // the same by row, in its place; may be null
  const float *query_norm = args["query_norm"], *key_norm = args["key_norm"];
  const float* query_scales = args["query_scales"];  // by position; may be null
  float eps = args["eps"], value_eps = args["value_eps"], value_scale = args["value_scale"];
  int heads = args["heads"], is_interleaved = args["is_interleaved"];
  int has_keys = args["has_keys"], has_values = args["has_values"];
  std::conditional_t<std::is_same_v<Element, int16_t>, FixedCache, KVCache<Element>> cache{args};
  Shard shard{args};

  int tasks(int rows) const override { return ceil_div(rows, RowOp::kRowsPerTask); }
  size_t scratch_size() const override { return cache.value_size; }

  void run(Task& task) const override {
    const int first = task.index * RowOp::kRowsPerTask;
    const int end = std::min(task.rows, first + RowOp::kRowsPerTask);
    for (int row = first; row < end; ++row) run_row(row, task.scratch);
  }

  void run_row(int row, float* scratch) const {
    const int size = cache.head_size, position = positions[row], slot = token_slots[row];
    if (slot < 0) return;
    const float* turn = angles.data ? angles[row] : rotary.data ? rotary[position] : nullptr;
    for (int head = 0; head < heads; ++head) rotate(qkv[row] + head * size, query_norm, turn);
    if (query_scales) scale_to(qkv[row], qkv[row], heads * size, query_scales[position]);
    if (!has_keys || !shard.keeps(position)) return;
    const int local = shard.kept_before(position);
    float *keys = qkv[row] + heads * size, *values = keys + cache.kv_heads * size;
    for (int head = 0; head < cache.kv_heads; ++head) {
      float *key = keys + head * size,
            *value = has_values ? values + head * cache.value_size : scratch;
      if (!has_values) std::copy_n(key, cache.value_size, value);
      if (value_eps) normalize(value, value, cache.value_size, nullptr, nullptr, value_eps);
      if (value_scale != 1) scale_to(value, value, cache.value_size, value_scale);
      rotate(key, key_norm, turn);
      cache.put(slot, head, local, key, value);
    }
  }

  void rotate(float* head, const float* norm, const float* turn) const {
    if (norm) normalize(head, head, cache.head_size, norm, nullptr, eps);
    if (!turn) return;
    const int half = (angles.data ? angles : rotary).columns / 2;
    if (is_interleaved) {
      for (int i = 0; i < half; ++i) {
        const float a = head[2 * i], b = head[2 * i + 1], cos = turn[i], sin = turn[half + i];
        head[2 * i] = a * cos - b * sin;
        head[2 * i + 1] = b * cos + a * sin;
      }
      return;
    }
    for_vectors(half, [&](int i, int count) INLINED {
      Vec cos = load_some(turn + i, count);
      Vec sin = load_some(turn + half + i, count);
      Vec a = load_some(head + i, count), b = load_some(head + half + i, count);
      store_some(head + i, count, a * cos - b * sin);
      store_some(head + half + i, count, b * cos + a * sin);
    });
  }
};

struct Angles : RowOp {
  using RowOp::RowOp;
  Matrix<float> out = args["out"];
  Matrix<const float> rotary = args["rotary"];
  Matrix<const int32_t> offsets = args["offsets"];
  const int32_t *axes = args["axes"], *shifts = args["shifts"];
  const int32_t *positions = args["positions"], *token_slots = args["token_slots"];

  void run_row(int row) const override {
    if (token_slots[row] < 0) return;
    const int place = positions[row] + shifts[token_slots[row]];
    for (int i = 0; i < out.columns; ++i) out[row][i] = rotary[place + offsets[row][axes[i]]][i];
  }
};

const Registration angles_op("angles", make_op<Angles>);
const Registration rotate_and_store_op("rotate_and_store", [](const Arguments& args) {
  return make_op_for<RotateAndStore, float, Half, Fp8, int16_t>(args, "blocks");
});

}  // namespace
