// Whisper's rules of decoding: suppressed tokens, and where timestamps may and must come.
#include "op.h"
#include "vec_math.h"

namespace {

struct SpeechRules : Op {
  using Op::Op;
  Matrix<float> logits = args["logits"];
  const int32_t *slots = args["slots"], *ends = args["ends"], *computed = args["computed"];
  const int32_t *lengths = args["lengths"], *prompt_lengths = args["prompt_lengths"];
  Matrix<const int32_t> tokens = args["tokens"];
  const int32_t* earliest = args["earliest"];
  int end = args["end"], no_speech = args["no_speech"], no_timestamps = args["no_timestamps"];
  int latest_start = args["latest_start"];

  int first = no_timestamps + 1, size = logits.columns;  // the timestamps lie between these

  int tasks(int rows) const override { return rows; }

  void run(Task& task) const override {
    const int slot = slots[task.index], position = computed[slot] + ends[task.index];
    if (!ends[task.index] || position < lengths[slot]) return;
    float* scores = logits[task.index];
    const int32_t *prompt = tokens[slot], *output = prompt + prompt_lengths[slot];
    const int count = position - prompt_lengths[slot];
    if (prompt[position - 1] == no_speech) {
      ban(scores, 0, end);
      return ban(scores, end + 1, size);
    }
    for (int i = 0; i < size; ++i) scores[i] = earliest[i] > count ? -kInfinity : scores[i];
    if (std::find(prompt, output, no_timestamps) != output) return;
    keep_segments_whole(scores, output, count);
    if (timestamps_outweigh_text(scores)) ban(scores, 0, first);
  }

  void keep_segments_whole(float* scores, const int32_t* output, int count) const {
    scores[no_timestamps] = -kInfinity;
    int last = no_timestamps;
    for (int i = 0; i < count; ++i) last = output[i] >= first ? output[i] : last;
    if (!count) {
      ban(scores, 0, first);
      ban(scores, latest_start + 1, size);
    } else if (output[count - 1] < first) {  // within a segment
      ban(scores, first, last + 1);
    } else if (count == 1 || output[count - 2] >= first) {  // one has begun
      ban(scores, first, size);
    } else {  // one has ended
      ban(scores, 0, end);
      ban(scores, first, last);
    }
  }

  bool timestamps_outweigh_text(const float* scores) const {
    const float peak = highest(scores, first, size);
    if (peak == -kInfinity) return false;
    Vec totals{};
    for (int i = first; i < size; i += kLanes) {
      totals += exp(load_some(scores + i, size - i, -kInfinity) - peak);
    }
    return peak + log(splat(sum_lanes(totals)))[0] > highest(scores, 0, first);
  }

  static float highest(const float* scores, int from, int to) {
    Vec peaks = splat(-kInfinity);
    for (int i = from; i < to; i += kLanes) {
      peaks = max(peaks, load_some(scores + i, to - i, -kInfinity));
    }
    return max_lanes(peaks);
  }

  static void ban(float* scores, int from, int to) {
    std::fill_n(scores + from, to - from, -kInfinity);
  }
};

const Registration speech_rules_op("speech_rules", make_op<SpeechRules>);

}  // namespace
