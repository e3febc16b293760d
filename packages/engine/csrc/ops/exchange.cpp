// Ops among ranks. Each posts its rows to a buffer, they meet, and each reads what it needs.
#include <atomic>
#include <chrono>
#include <thread>

#include "op.h"

namespace {

// Two sides of a slot for each rank. They are used in turn, so that a rank can post for the next
// meeting while others still read for the last. group.py has the same layout.
struct ExchangeBuffer {
  Matrix<float> slots;
  Matrix<int64_t> signs;  // a cache line for each rank, with its meetings; and one with a stop sign
  int rank, size;

  explicit ExchangeBuffer(const Arguments& args)
      : slots(args["slots"]), signs(args["signs"]), rank(args["rank"]), size(signs.rows - 1) {}

  std::atomic<int64_t>& sign(int row) const {
    return *reinterpret_cast<std::atomic<int64_t>*>(signs[row]);
  }
  int64_t meetings() const { return sign(rank).load(std::memory_order_relaxed); }
  float* slot(int of, int64_t meeting) const { return slots[meeting % 2 * size + of]; }
};

struct Post : RowOp {
  using RowOp::RowOp;
  ExchangeBuffer buffer{args};
  Matrix<const float> x = args["x"];
  int64_t stride = args["stride"];

  void run_row(int row) const override {
    std::copy_n(x[row], x.columns, buffer.slot(buffer.rank, buffer.meetings() + 1) + row * stride);
  }
};

// Through shared memory. It spins, then offers the core to others, then naps.
struct Meet : Op {
  using Op::Op;
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kSpin{20}, kYield{3000}, kNap{50};
  ExchangeBuffer buffer{args};

  int tasks(int) const override { return 1; }

  void run(Task&) const override {
    const int64_t meeting = ++buffer.sign(buffer.rank);
    const Clock::time_point start = Clock::now();
    for (int other = 0; other < buffer.size; ++other) {
      while (buffer.sign(other) < meeting && !buffer.sign(buffer.size)) {
        if (const auto waited = Clock::now() - start; waited > kYield) {
          std::this_thread::sleep_for(kNap);
        } else if (waited > kSpin) {
          std::this_thread::yield();
        }
      }
    }
  }
};

// Has the host do something with the rows in use, in its turn among the ops.
struct Call : Op {
  using Op::Op;
  using Function = void (*)(int rows);
  const int64_t* address = args["function"];
  Function function = reinterpret_cast<Function>(*address);

  int tasks(int) const override { return 1; }
  void run(Task& task) const override { function(task.rows); }
};

// In rank order, so that every rank gets the same bits.
struct SumPosted : RowOp {
  using RowOp::RowOp;
  ExchangeBuffer buffer{args};
  Matrix<float> out = args["out"];

  void run_row(int row) const override {
    const int64_t meeting = buffer.meetings(), start = int64_t{row} * out.columns;
    for (int i = 0; i < out.columns; i += kLanes) {
      const int left = out.columns - i;
      Vec sum = load_some(buffer.slot(0, meeting) + start + i, left);
      for (int other = 1; other < buffer.size; ++other) {
        sum += load_some(buffer.slot(other, meeting) + start + i, left);
      }
      store_some(out[row] + i, left, sum);
    }
  }
};

struct GatherPosted : RowOp {
  using RowOp::RowOp;
  ExchangeBuffer buffer{args};
  Matrix<float> out = args["out"];
  const int32_t* widths = args["widths"];
  int64_t stride = args["stride"];

  void run_row(int row) const override {
    float* into = out[row];
    for (int other = 0; other < buffer.size; ++other) {
      into = std::copy_n(buffer.slot(other, buffer.meetings()) + row * stride, widths[other], into);
    }
  }
};

const Registration post_op("post", make_op<Post>);
const Registration meet_op("meet", make_op<Meet>);
const Registration call_op("call", make_op<Call>);
const Registration sum_posted_op("sum_posted", make_op<SumPosted>);
const Registration gather_posted_op("gather_posted", make_op<GatherPosted>);

}  // namespace
