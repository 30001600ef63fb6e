// Runs kernels at once, or collects them and runs them together. A kernel streams enough memory to empty the
// caches, so Python is several times slower between two kernels than when it calls them all in a row.
#pragma once

#include <chrono>
#include <functional>
#include <utility>
#include <vector>

namespace leyden {

class Queue {
 public:
  bool itemise = false;
  double seconds = 0;         // in all kernels so far
  std::vector<double> items;  // with `itemise`, in each

  void add(std::function<void()> kernel) { kernels_.push_back(std::move(kernel)); }
  void clear() { kernels_.clear(); }

  void run() {
    auto last = std::chrono::steady_clock::now();
    for (const auto& kernel : std::exchange(kernels_, {})) {
      kernel();
      const auto began = std::exchange(last, std::chrono::steady_clock::now());
      const double taken = std::chrono::duration<double>(last - began).count();
      seconds += taken;
      if (itemise) items.push_back(taken);
    }
  }

 private:
  std::vector<std::function<void()>> kernels_;
};

}  // namespace leyden
