// A persistent thread pool. Workers spin briefly between the ops of a step, and sleep when idle.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace leyden {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(i) for each i in [0, count), and returns when all are done. The caller works too.
  // Each thread starts on its own run of neighbouring tasks, then helps with the others' runs.
  // One caller at a time; tasks do not call run.
  template <class Task>
  void run(int64_t count, const Task& task) {
    dispatch(count, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
  }

  // One call of `run`, as it would go with a core for each thread and memory that kept up with them all.
  struct Round {
    int64_t tasks;
    double seconds, busiest_seconds;  // of all the tasks, and of the thread that has most to do
  };

  // While this holds a list, the caller runs every task itself and notes each round. It shows on a small machine
  // how the work would be shared on a large one.
  std::optional<std::vector<Round>> rehearsal;

 private:
  using Call = void (*)(const void*, int64_t);
  struct alignas(128) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void dispatch(int64_t count, Call call, const void* task);
  void rehearse(int64_t count, Call call, const void* task);
  void work(int thread);
  void serve(int thread);
  uint64_t await_round(uint64_t seen);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  Call call_ = nullptr;
  const void* task_ = nullptr;
  std::exception_ptr failure_;
  alignas(128) std::atomic<uint64_t> round_{0};  // odd while workers may join
  alignas(128) std::atomic<int> joined_{0};
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace leyden
