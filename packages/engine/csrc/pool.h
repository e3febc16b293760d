// The threads that run graphs, in order and behind the caller's back, as a CUDA stream does.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "run.h"

// Threads claim tasks and wait for tasks, never for each other. One that loses its core to another
// process holds up the rest only for the task in its hands, and not even that if it is revocable.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();  // runs what is queued first

  // Returns a ticket at once. The graph and its tensors must live until `wait` returns for it.
  uint64_t submit(const Graph& graph);
  void wait(uint64_t ticket);

 private:
  void serve(int thread);
  void start_next();
  void work(Run& run, int thread);
  void report(Stage& stage, Hands& own);
  void take_over(Stage& stage, Hands& own);
  template <class Condition, class Action>
  void wait_until(Condition ready, Action meanwhile);

  std::vector<Hands> hands_;  // one for each thread
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable work_changed_, ticket_done_;
  std::deque<const Graph*> queue_;
  std::shared_ptr<Run> current_;
  uint64_t submitted_ = 0, completed_ = 0, stages_ = 0;
  std::multiset<uint64_t> awaited_;
  int stragglers_ = 0;  // threads still computing a task that was taken from them

  alignas(kCacheLine) std::atomic<uint64_t> started_{0};
  std::atomic<bool> closing_{false};
  std::atomic<int> sleepers_{0};
};
