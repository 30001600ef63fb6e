#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace leyden {
namespace {

// Longer than the Python between two ops or two steps, so that a busy engine's workers never sleep.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Every thread computes in one floating-point mode, whatever the host program has set:
// round to nearest, with subnormals flushed (a decaying state is full of them, and they are slow).
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kMode); }
  ~FloatMode() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kMode = 0x9FC0;  // FTZ, DAZ, exceptions masked
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kMode = uint64_t{1} << 24;  // FZ
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Leyden's kernels need x86-64 or AArch64"
#endif
  uint64_t saved_;
};

// One turn of a wait. It yields now and then, in case the awaited thread needs this core.
void relax(unsigned turn) {
  if (turn % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int t = 1; t < threads; ++t) workers_.emplace_back([this, t] { serve(t); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int64_t count, Call call, const void* task) {
  const FloatMode mode;
  if (rehearsal) return rehearse(count, call, task);
  if (count <= 1 || workers_.empty()) {
    for (int64_t i = 0; i < count; ++i) call(task, i);
    return;
  }
  call_ = call;
  task_ = task;
  for (int t = 0; t < threads(); ++t) {
    shares_[t].next.store(count * t / threads(), std::memory_order_relaxed);
    shares_[t].end = count * (t + 1) / threads();
  }
  ++round_;
  if (asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  // Every task is now taken. Only workers that joined are awaited, so a descheduled one delays nothing.
  ++round_;
  for (unsigned turn = 1; joined_ > 0; ++turn) relax(turn);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::rehearse(int64_t count, Call call, const void* task) {
  Round round{count, 0, 0};
  std::vector<double> busy(threads());
  for (int64_t i = 0; i < count; ++i) {
    const auto began = std::chrono::steady_clock::now();
    call(task, i);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    round.seconds += seconds;
    round.busiest_seconds = std::max(round.busiest_seconds, *std::ranges::min_element(busy) += seconds);
  }
  rehearsal->push_back(round);
}

void Pool::work(int thread) {
  try {
    for (int k = 0; k < threads(); ++k) {
      Share& share = shares_[(thread + k) % threads()];
      // Only looked at first: were every thread to write to every empty run, their lines would pass among all the cores.
      if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) call_(task_, i);
    }
  } catch (...) {
    std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

uint64_t Pool::await_round(uint64_t seen) {
  uint64_t round;
  const auto called = [&] { return (round = round_) != seen || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned turn = 1; !called(); ++turn) {
    relax(turn);
    if (turn % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      ++asleep_;
      wake_.wait(lock, called);
      --asleep_;
    }
  }
  return round;
}

void Pool::serve(int thread) {
  const FloatMode mode;
  for (uint64_t round = 0; !stopping_;) {
    round = await_round(round);
    if (round % 2 == 0) continue;
    ++joined_;
    if (round_ == round) work(thread);
    --joined_;
  }
}

}  // namespace leyden
