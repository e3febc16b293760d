// The thread pool: passing from run to run, and waiting without keeping a core from others.
#include "pool.h"

#include <chrono>

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kSpinTime{10}, kYieldTime{300};

}  // namespace

Pool::Pool(int threads) : hands_(threads) {
  for (int thread = 0; thread < threads; ++thread)
    threads_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  wait(submitted_);
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

uint64_t Pool::submit(const Graph& graph) {
  std::lock_guard lock(mutex_);
  queue_.push_back(&graph);
  if (!current_) start_next();
  return ++submitted_;
}

void Pool::wait(uint64_t ticket) {
  std::unique_lock lock(mutex_);
  const auto own = awaited_.insert(ticket);
  // A straggler still reads its inputs, which the caller may be about to free.
  ticket_done_.wait(lock, [&] { return completed_ >= ticket && stragglers_ == 0; });
  awaited_.erase(own);
}

// With the mutex held. A run is set up only now, because earlier ones write its row counts.
void Pool::start_next() {
  current_ = nullptr;
  if (queue_.empty()) return;
  current_ = std::make_shared<Run>(*queue_.front(), hands_.size(), stages_);
  stages_ += queue_.front()->size();
  queue_.pop_front();
  ++started_;
  work_changed_.notify_all();
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !closing_;) {
    wait_until([&] { return started_ != seen || closing_; }, [](auto) {});
    std::unique_lock lock(mutex_);
    seen = started_;
    const std::shared_ptr<Run> run = current_;
    if (!run) continue;
    lock.unlock();
    work(*run, thread);
    lock.lock();
    if (current_ != run) continue;  // another thread got here first
    const bool awaited = awaited_.count(++completed_);
    start_next();
    lock.unlock();
    if (awaited) ticket_done_.notify_all();
  }
}

void Pool::work(Run& run, int thread) {
  const int threads = hands_.size();
  Hands& own = hands_[thread];
  own.reserve(run.scratch_size);
  Share* shares = run.shares.data();
  HeadStart head_start;
  for (Stage& stage : run.stages) {
    if (&stage != &run.stages.back()) {  // a step's weights have driven the ops from the caches
      const char* next = reinterpret_cast<const char*>((&stage)[1].op);
      for (int line = 0; line < 4; ++line) __builtin_prefetch(next + line * kCacheLine);
    }
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < threads && stage.unfinished > own.done; ++i) {
      Share& share = shares[(thread + i) % threads];
      for (int task; (task = share.take(i == 0)) >= 0;) {
        if (stage.revocable) own.offer(stage, task);
        if (own.perform(stage, task)) continue;
        std::lock_guard lock(mutex_);
        if (--stragglers_ == 0) ticket_done_.notify_all();
      }
    }
    // Another's task is overdue once it has taken twice as long as this thread's did.
    const Clock::duration patience =
        own.done ? kSpinTime + 2 * (Clock::now() - start) / own.done : kYieldTime / 2;
    report(stage, own);
    head_start.aim(stage.next_stream, thread, threads);
    while (stage.unfinished > 0 && head_start.step()) continue;
    wait_until([&] { return stage.unfinished == 0; },
               [&](Clock::duration waited) {
                 if (waited > patience) take_over(stage, own);
               });
    shares += threads;
  }
}

void Pool::report(Stage& stage, Hands& own) {
  const int done = std::exchange(own.done, 0);
  if (done && stage.unfinished.fetch_sub(done) == done && sleepers_ > 0) {
    // A sleeper holds the mutex from its last look at the condition until it is asleep.
    std::lock_guard lock(mutex_);
    work_changed_.notify_all();
  }
}

// Does one overdue task again. It is not offered a second time, so this cannot go on for ever.
void Pool::take_over(Stage& stage, Hands& own) {
  for (Hands& other : hands_) {
    if (!other.has_offer()) continue;
    std::unique_lock lock(mutex_);  // so that the straggler is counted before it can return
    if (int task = other.give_up(stage, own); task >= 0) {
      ++stragglers_;
      lock.unlock();
      own.perform(stage, task);
      return report(stage, own);
    }
  }
}

// Spins, then offers the core to others, then sleeps.
template <class Condition, class Action>
void Pool::wait_until(Condition ready, Action meanwhile) {
  if (ready()) return;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < kYieldTime; waited = Clock::now() - start) {
    meanwhile(waited);
    for (int i = 0; i < 16; ++i) {
      if (ready()) return;
      relax();
    }
    if (waited > kSpinTime) std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  work_changed_.wait(lock, ready);
  --sleepers_;
}
