// Paged attention for prefill and decode alike.
//
// Keys are taken in segments aligned to absolute positions, and those are dealt in turn to a few
// stripes. A query's result for each segment is computed from nothing and folded into its stripe's
// in order, and then the stripes are folded in order. A masked key adds an exact zero. So its bits
// depend neither on which other queries share its task, nor on whether threads share its stripes.
#include <atomic>
#include <climits>

#include "op.h"
#include "ops/fixed_segment.h"
#include "ops/float_segment.h"

namespace {

constexpr int kTaskQueries = 96, kStripes = 8;
constexpr int kMostSharedQueries = 512;  // in a step whose stripes are tasks of their own

// One KV head, with all its query heads, for a span of one sequence's tokens; and some stripes.
struct Work {
  int slot, head, row, queries;
  int first_key, end_key;  // of those that any query sees
  int first_stripe, end_stripe;

  SegmentPlace segment(int number) const {
    return {slot, head, number * kSegment, std::max(number * kSegment, first_key),
            std::min((number + 1) * kSegment, end_key)};
  }

  SegmentPlace first_in(int stripe) const {
    const int first = first_key / kSegment;
    return segment(first + (stripe + kStripes - first % kStripes) % kStripes);
  }

  // The first segment that has keys, from this stripe on. It is empty if there is none.
  SegmentPlace first_from(int stripe) const {
    for (; stripe < end_stripe; ++stripe) {
      if (!first_in(stripe).empty()) return first_in(stripe);
    }
    return {};
  }
};

// The queries' results so far.
struct Results {
  float* outputs;    // [queries][value_size]
  Softmax* softmax;  // [queries]
};

template <class Element>
struct Attention : Op {
  using Op::Op;
  using Segment =
      std::conditional_t<std::is_same_v<Element, int16_t>, FixedSegment, FloatSegment<Element>>;

  Matrix<float> out = args["out"];
  Matrix<float> log_sums = args["log_sums"];  // may be null
  Matrix<const float> qkv = args["qkv"];
  const int32_t *slots = args["slots"], *starts = args["starts"], *positions = args["positions"];
  const int32_t* key_counts = args["key_counts"];  // by slot; null if attention is causal
  const int32_t* last_seen = args["last_seen"];    // by row; may be null
  const int32_t* first_rows = args["first_rows"];  // if not null, no other row is read
  const float* sinks = args["sinks"];              // by head; may be null
  Matrix<const float> position_bias = args["position_bias"];  // may be null
  int heads = args["heads"], window = args["window"];         // 0 is no window
  int is_chunked = args["is_chunked"], sees_ahead = args["sees_ahead"];
  int threads = args["threads"];
  float scale = args["scale"], soft_cap = args["soft_cap"];
  typename Segment::Cache cache{args};
  Shard shard{args};

  int query_size = cache.head_size, size = cache.value_size, group = heads / cache.kv_heads;
  int span = std::max(1, kTaskQueries / group);
  int result_size = size + kLanes * ceil_div(sizeof(Softmax), sizeof(Vec));  // floats, for a query

  // For shared stripes: their results, and by a work's first query, how many of them are done.
  std::unique_ptr<float[]> shared{new float[kMostSharedQueries * kStripes * result_size]};
  mutable std::atomic<uint8_t> stripes_done[kMostSharedQueries] = {};

  // A bound on the spans before a sequence, that needs no running sum. Some spans are empty.
  int spans_before(int sequence) const { return starts[sequence] / span + sequence; }

  // A few decoding sequences have too few heads to keep the threads evenly busy.
  bool shares_stripes(int sequences) const {
    return threads > 1 && spans_before(sequences) * cache.kv_heads < 8 * threads &&
           starts[sequences] <= kMostSharedQueries / heads;
  }

  int tasks(int sequences) const override {
    return spans_before(sequences) * cache.kv_heads * (shares_stripes(sequences) ? kStripes : 1);
  }

  size_t scratch_size() const override { return span * group * (query_size + 2 * result_size); }

  void run(Task& task) const override {
    const Work work = work_of(task.index, task.rows);
    const bool is_shared = shares_stripes(task.rows);
    // The first stripe always takes part, since a query that sees no key gets a result too.
    if (!work.queries || (work.first_stripe && work.first_from(work.first_stripe).empty())) return;
    if (task.is_first) Lookahead(cache, work.first_from(work.first_stripe), 1).finish();
    SegmentPlace later{};  // what this thread is likely to start its next task on
    const int last = std::min(task.index + kStripes, tasks(task.rows) - 1);
    for (int index = task.index + 1; index <= last && later.empty(); ++index) {
      const Work next = work_of(index, task.rows);
      if (next.queries) later = next.first_from(next.first_stripe);
    }

    float* queries = task.scratch;
    const float factor = scale * cache.key_scale(work.head);
    for_queries(work, [&](int q, int row, int head) INLINED {
      const float* query = qkv[row] + head * query_size;
      Segment::encode(queries + q * query_size, query, query_size, factor);
      // Rows are too far apart for the hardware to fetch the next task's queries, or the results.
      prefetch<0>(query + group * query_size, query_size);
      prefetch<1>(out[row] + head * size, size);
    });
    const Results whole = results_at(queries + work.queries * query_size, work);
    if (is_shared) {
      attend(work, work.first_stripe, queries, shared_results(work, work.first_stripe), later);
      if (!gather_stripes(work, whole)) return;
    } else {
      const Results own = results_at(whole.outputs + work.queries * result_size, work);
      attend(work, 0, queries, whole, later);  // to fold it into nothing would change no bit
      for (int stripe = 1; stripe < kStripes; ++stripe) {
        if (work.first_in(stripe).empty()) continue;
        attend(work, stripe, queries, own, later);
        fold(work, whole, own);
      }
    }
    finish(work, whole);
  }

 private:
  int head_of(const Work& work, int query) const { return work.head * group + query % group; }

  // Calls `body` with each query's number, row and head.
  template <class Body>
  INLINE void for_queries(const Work& work, Body body) const {
    for (int q = 0, row = work.row; q < work.queries; ++row) {
      for (int i = 0; i < group; ++i) body(q++, row, work.head * group + i);
    }
  }

  // As the shard numbers them.
  std::pair<int, int> keys_seen(int slot, int row) const {
    const int position = positions[row];
    const int behind = is_chunked ? position % window : window ? window - 1 : position;
    const int last = sees_ahead && last_seen ? std::max(position, last_seen[row]) : position;
    int end = key_counts ? key_counts[slot] : last + 1;
    if (key_counts && window) end = std::min(end, position - (is_chunked ? behind : 0) + window);
    return {shard.kept_before(std::max(0, position - behind)), shard.kept_before(end)};
  }

  PositionBias bias_of(const Work& work, int query) const {
    const int reach = position_bias.columns / 2, position = positions[work.row + query / group];
    return {position_bias[head_of(work, query)] + reach, reach, shard.index - position,
            shard.count};
  }

  Work work_of(int index, int sequences) const {
    const int parts = shares_stripes(sequences) ? kStripes : 1, stripe = index % parts;
    const int head = index / parts % cache.kv_heads, number = index / parts / cache.kv_heads;
    int sequence = 0;
    for (int after = sequences; after - sequence > 1;) {
      int middle = (sequence + after) / 2;
      (spans_before(middle) <= number ? sequence : after) = middle;
    }
    const int row = starts[sequence] + (number - spans_before(sequence)) * span;
    const int end_row = std::min(starts[sequence + 1], first_rows ? starts[sequence] + 1 : INT_MAX);
    const int tokens = std::min(span, end_row - row), slot = slots[sequence];
    if (tokens <= 0) return {};
    const int first = keys_seen(slot, row).first, end = keys_seen(slot, row + tokens - 1).second;
    return {slot, head, row, tokens * group, first, end, stripe, stripe + kStripes / parts};
  }

  Results results_at(float* memory, const Work& work) const {
    return {memory, reinterpret_cast<Softmax*>(memory + work.queries * size)};
  }

  // Works are numbered by the queries before them.
  int number_of(const Work& work) const { return work.row * heads + work.head * work.queries; }

  Results shared_results(const Work& work, int stripe) const {
    return results_at(&shared[(number_of(work) * kStripes + stripe * work.queries) * result_size],
                      work);
  }

  // Computes one stripe's results from nothing.
  void attend(const Work& work, int stripe, const float* queries, Results results,
              const SegmentPlace& later) const {
    const auto [outputs, softmax] = results;
    std::fill_n(outputs, work.queries * size, 0.f);
    for (int q = 0, row = work.row; q < work.queries; q += group) {
      const auto [first, end] = keys_seen(work.slot, row++);
      std::uninitialized_fill_n(softmax + q, group, Softmax{first, end - 1});
    }
    const int tiles = ceil_div(work.queries, kTileQueries);
    for (SegmentPlace at = work.first_in(stripe), next; !at.empty(); at = next) {
      next = work.segment(at.base / kSegment + kStripes);
      const SegmentPlace following = next.empty() ? work.first_from(stripe + 1) : next;
      Lookahead ahead(cache, following.empty() ? later : following, tiles);
      const Segment segment(cache, at);
      for (int t = 0, q = 0; t < tiles; ++t) {
        const int rows = work.queries * (t + 1) / tiles - q;
        PositionBias biases[kTileQueries];
        for (int r = 0; position_bias.data && r < rows; ++r) biases[r] = bias_of(work, q + r);
        const QueryTile tile{std::max(at.base, softmax[q].first_key),
                             std::min(at.end, softmax[q + rows - 1].last_key + 1),
                             queries + q * query_size,
                             outputs + q * size,
                             softmax + q,
                             soft_cap,
                             position_bias.data ? biases : nullptr,
                             ahead};
        q += rows;
        if (tile.begin >= tile.end) continue;
        with_constant<kTileQueries>(rows, [&](auto n) { segment.template attend<n()>(tile); });
      }
      ahead.finish();
    }
  }

  void fold(const Work& work, Results whole, Results stripe) const {
    for (int q = 0; q < work.queries; ++q) {
      whole.softmax[q].fold(stripe.softmax[q].peak, stripe.softmax[q].total);
    }
    for (int q = 0; q < work.queries; ++q) {
      const Softmax state = whole.softmax[q];
      for (int i = q * size, end = i + size; i < end; i += kLanes) {
        state.mix(whole.outputs + i, load(stripe.outputs + i));
      }
    }
  }

  // Counts a shared stripe as done. The task that does the last one folds them all, and gets true.
  bool gather_stripes(const Work& work, Results whole) const {
    int stripes = 1;
    for (int stripe = 1; stripe < kStripes; ++stripe) stripes += !work.first_in(stripe).empty();
    std::atomic<uint8_t>& done = stripes_done[number_of(work)];
    if (++done < stripes) return false;
    done.store(0, std::memory_order_relaxed);
    std::memcpy(whole.outputs, shared_results(work, 0).outputs,
                work.queries * (size * sizeof(float) + sizeof(Softmax)));
    for (int stripe = 1; stripe < kStripes; ++stripe) {
      if (!work.first_in(stripe).empty()) fold(work, whole, shared_results(work, stripe));
    }
    return true;
  }

  void finish(const Work& work, Results results) const {
    for_queries(work, [&](int q, int row, int head) INLINED {
      Softmax state = results.softmax[q];
      const bool has_sink = sinks && shard.index == 0;
      if (has_sink) state.fold(sinks[head], 1);
      const float total = state.first_key > state.last_key ? 1 : state.total;
      const float factor = cache.value_scale(work.head) / total * (has_sink ? state.old_share : 1);
      scale_to(out[row] + head * size, results.outputs + q * size, size, factor);
      if (log_sums.data) log_sums[row][head] = state.peak + log(splat(total))[0];
    });
  }
};

const Registration attention_op("attention", [](const Arguments& args) {
  return make_op_for<Attention, float, Half, Fp8, int16_t>(args, "blocks");
});

}  // namespace
