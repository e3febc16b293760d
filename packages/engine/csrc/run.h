// One run through a list of launches, and the claiming of its tasks.
#pragma once

#include <atomic>
#include <vector>

#include "op.h"

struct Launch {
  std::unique_ptr<Op> op;
  int most_rows;
  const int32_t* rows;  // read anew for each run; null means `most_rows`
};

using Graph = std::vector<Launch>;

// One thread's share of a launch. The owner takes from the front, so that it reads memory in one
// stream; the others, when they have finished their own, take from the back.
class alignas(kCacheLine) Share {
 public:
  void assign(uint64_t begin, uint64_t end) {
    range_.store(end << 32 | begin, std::memory_order_relaxed);
  }

  // A task's number, or -1 if none is left.
  int take(bool owner) {
    uint64_t range = range_.load(std::memory_order_relaxed);
    for (;;) {
      uint32_t begin = range, end = range >> 32;
      if (begin == end) return -1;
      uint64_t rest = owner ? range + 1 : range - (uint64_t{1} << 32);
      if (range_.compare_exchange_weak(range, rest, std::memory_order_relaxed)) {
        return owner ? begin : end - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> range_;
};

// A launch, while it runs.
struct alignas(kCacheLine) Stage {
  const Op* op;
  uint64_t number;  // counts on across runs, so that a late thread cannot take one for another
  int rows;
  bool revocable;
  std::atomic<int> unfinished;
  Planes next_stream;  // of the next stage that has one
};

// A late thread may still look at a run after it has ended. It then finds no task, and so never
// touches the graph, which may be gone.
struct Run {
  std::vector<Stage> stages;
  std::vector<Share> shares;  // [stage][thread]
  size_t scratch_size = 0;

  Run(const Graph& graph, int threads, uint64_t first_number)
      : stages(graph.size()), shares(graph.size() * threads) {
    for (size_t i = 0; i < graph.size(); ++i) {
      const auto& [op, most_rows, rows] = graph[i];
      Stage& stage = stages[i];
      stage.op = op.get();
      stage.number = first_number + i;
      stage.rows = rows ? std::clamp(*rows, 0, most_rows) : most_rows;
      stage.revocable = op->revocable();
      const int64_t tasks = stage.rows ? op->tasks(stage.rows) : 0;
      stage.unfinished.store(tasks, std::memory_order_relaxed);
      auto edge = [&](int thread) { return (tasks * thread + threads - 1) / threads; };
      for (int t = 0; t < threads; ++t) shares[i * threads + t].assign(edge(t), edge(t + 1));
      scratch_size = std::max(scratch_size, op->scratch_size());
    }
    Planes stream{};
    for (size_t i = graph.size(); i-- > 0;) {
      stages[i].next_stream = stream;
      if (const auto own = stages[i].op->stream(); own.data) stream = own;
    }
  }
};

// Keeps memory busy while a thread waits, with the start of its share of the next large read.
class HeadStart {
 public:
  void aim(const Planes& stream, int thread, int threads) {
    if (stream.data == std::exchange(stream_, stream).data) return;
    at_ = stream[ceil_div(stream.rows * thread, threads)];
    end_ = at_ + std::min(stream.rows / threads * stream.stride, kMostBytes / stream.count);
  }

  // Takes about as long as a pause.
  bool step() {
    if (at_ >= end_) return false;
    for (int lines = 0; lines < 8; at_ += kCacheLine) {
      for (int i = 0; i < stream_.count; ++i, ++lines)
        __builtin_prefetch(at_ + i * stream_.gap(), 0, 2);
    }
    return true;
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 18;  // well within a second-level cache
  Planes stream_{};
  const uint8_t *at_ = nullptr, *end_ = nullptr;
};

// What one thread holds in the current stage: a task, and a count of those that it has done but not
// yet reported. While the task is on offer, another thread can take both.
class alignas(kCacheLine) Hands final : public Task {
 public:
  int done = 0;

  void reserve(size_t floats) {
    if (memory_.size() * kLanes < floats) memory_.resize(floats / kLanes + 1);
    scratch = reinterpret_cast<float*>(memory_.data());
  }

  // Lets others take the task that this thread is about to perform.
  void offer(const Stage& stage, int task) {
    if ((task | done) > kMask) return;
    offered_ = tag(stage) | uint64_t(done) << kBits | task;
    offer_.store(offered_, std::memory_order_release);
  }

  // Returns false if the task, and `done` with it, was taken.
  bool perform(const Stage& stage, int task) {
    index = task;
    rows = stage.rows;
    is_first = std::exchange(last_stage_, stage.number) != stage.number;
    kept_ = true;
    stage.op->run(*this);
    done = kept_ ? done + 1 : 0;
    return kept_;
  }

  bool commit() override {
    if (offered_) kept_ = offer_.exchange(0) == std::exchange(offered_, 0);
    return kept_;
  }

  bool has_offer() const { return offer_.load(std::memory_order_relaxed); }

  // Returns the task that `taker` must now perform, or -1.
  int give_up(const Stage& stage, Hands& taker) {
    uint64_t offer = offer_.load();
    if ((offer ^ tag(stage)) >> 2 * kBits || stage.unfinished == 0) return -1;
    if (!offer_.compare_exchange_strong(offer, 0)) return -1;
    taker.done += offer >> kBits & kMask;
    return offer & kMask;
  }

 private:
  // An offer is one word: the stage's number, a 1, `done` and the task. No offer is 0.
  static constexpr int kBits = 18, kMask = (1 << kBits) - 1;
  static uint64_t tag(const Stage& stage) { return (2 * stage.number + 1) << 2 * kBits; }

  std::atomic<uint64_t> offer_{0};
  uint64_t offered_ = 0, last_stage_ = -1;
  bool kept_ = true;
  std::vector<Vec> memory_;
};
