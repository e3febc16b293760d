// The threads that run a list of launches, one launch after another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "op.h"

struct Launch {
  std::unique_ptr<Op> op;
  int most_rows;
  const int32_t* rows;  // read anew for each run; null means `most_rows`
};

using Graph = std::vector<Launch>;

// Threads claim tasks and wait for tasks, never for each other. One that loses its core to another
// process holds up the rest only for the task in its hands.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Returns when every launch is done. The calling thread works too.
  void run(const Graph& graph);

 private:
  struct Run;

  void help(int thread);
  void work(Run& run, int thread);
  template <class Condition>
  void wait_until(Condition ready);
  void wake_sleepers();

  const int threads_;
  std::vector<std::thread> helpers_;
  std::vector<std::vector<Vec>> scratch_;  // per thread
  std::mutex one_caller_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Run> current_;  // null tells the helpers to end
  alignas(kCacheLine) std::atomic<uint64_t> runs_{0};
  std::atomic<int> sleepers_{0};
};
