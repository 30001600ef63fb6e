// Runs kernels at once, or collects them and runs them together. A kernel streams enough memory to empty the
// caches, so Python is several times slower between two kernels than when it calls them all in a row.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace leyden {

// With its arguments.
using BoundKernel = std::function<void()>;

class Queue {
 public:
  bool itemise = false;
  double seconds = 0;         // in all kernels so far
  std::vector<double> items;  // with `itemise`, in each

  void add(BoundKernel kernel) { kernels_.push_back(std::move(kernel)); }
  std::vector<BoundKernel> take() { return std::exchange(kernels_, {}); }

  void run(std::span<const BoundKernel> kernels) {
    auto last = std::chrono::steady_clock::now();
    for (const auto& kernel : kernels) {
      kernel();
      const auto began = std::exchange(last, std::chrono::steady_clock::now());
      const double taken = std::chrono::duration<double>(last - began).count();
      seconds += taken;
      if (itemise) items.push_back(taken);
    }
  }

 private:
  std::vector<BoundKernel> kernels_;
};

}  // namespace leyden
