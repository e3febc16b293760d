// The thread pool: claiming tasks, and waiting without taking a core from those who need it.
#include "pool.h"

#include <chrono>

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kSpinTime{5}, kYieldTime{300};

}  // namespace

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

struct alignas(kCacheLine) Stage {
  const Op* op;
  int rows;
  std::atomic<int> unfinished;
};

// A late helper may still look at a run after it has ended. It then finds no task, and so never
// touches the graph, which may be gone.
struct Pool::Run {
  std::vector<Stage> stages;
  std::vector<Share> shares;  // [stage][thread]

  Run(const Graph& graph, int threads) : stages(graph.size()), shares(graph.size() * threads) {
    for (size_t i = 0; i < graph.size(); ++i) {
      const Launch& launch = graph[i];
      int rows = launch.rows ? std::clamp(*launch.rows, 0, launch.most_rows) : launch.most_rows;
      int64_t tasks = rows ? launch.op->tasks(rows) : 0;
      stages[i].op = launch.op.get();
      stages[i].rows = rows;
      stages[i].unfinished.store(tasks, std::memory_order_relaxed);
      auto edge = [&](int thread) { return (tasks * thread + threads - 1) / threads; };
      for (int t = 0; t < threads; ++t) shares[i * threads + t].assign(edge(t), edge(t + 1));
    }
  }
};

Pool::Pool(int threads) : threads_(threads), scratch_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    current_ = nullptr;
    ++runs_;
  }
  wake_sleepers();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::run(const Graph& graph) {
  std::lock_guard caller(one_caller_);
  size_t vectors = 0;
  for (const Launch& launch : graph) {
    vectors = std::max(vectors, launch.op->scratch_size() / kLanes + 1);
  }
  for (std::vector<Vec>& scratch : scratch_) {
    if (scratch.size() < vectors) scratch.resize(vectors);
  }
  auto run = std::make_shared<Run>(graph, threads_);
  {
    std::lock_guard lock(mutex_);
    current_ = run;
    ++runs_;
  }
  wake_sleepers();
  work(*run, 0);
}

void Pool::help(int thread) {
  for (uint64_t seen = 0;;) {
    wait_until([&] { return runs_ != seen; });
    std::unique_lock lock(mutex_);
    seen = runs_;
    std::shared_ptr<Run> run = current_;
    lock.unlock();
    if (!run) return;
    work(*run, thread);
  }
}

void Pool::work(Run& run, int thread) {
  Share* shares = run.shares.data();
  for (Stage& stage : run.stages) {
    int done = 0;
    for (int i = 0; i < threads_ && stage.unfinished > done; ++i) {
      Share& share = shares[(thread + i) % threads_];
      for (int task; (task = share.take(i == 0)) >= 0; ++done) {
        stage.op->run(task, stage.rows, reinterpret_cast<float*>(scratch_[thread].data()));
      }
    }
    if (done && stage.unfinished.fetch_sub(done) == done) wake_sleepers();
    wait_until([&] { return stage.unfinished == 0; });
    shares += threads_;
  }
}

// Spins, then offers the core to others, then sleeps.
template <class Condition>
void Pool::wait_until(Condition ready) {
  if (ready()) return;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < kYieldTime; waited = Clock::now() - start) {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return;
      relax();
    }
    if (waited > kSpinTime) std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::wake_sleepers() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it is asleep.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}
