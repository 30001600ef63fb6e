// Keeps the process alive when a mapped file is cut short, as `cp` does to the file that it overwrites.
//
// Reading a page that the file no longer has raises SIGBUS. Within a guarded range the reader gets zeros instead,
// and the guard notes it, so that its owner can discard whatever was computed. The zeros stay for as long as the
// mapping does. A file that changes without a missing page being read raises nothing, and is not noticed here.
#pragma once

#include <signal.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace leyden {

class MappingGuard {
 public:
  // The range lies in a read-only file mapping, which must outlive the guard.
  MappingGuard(const void* data, size_t bytes);
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();

  bool faulted() const { return faulted_; }

 private:
  static void install_handler();
  static void on_bus_error(int number, siginfo_t* info, void* context);
  static bool replace_with_zeros(uintptr_t address);

  const uintptr_t begin_, end_;  // whole pages
  std::atomic<bool> faulted_{false};
  std::atomic<MappingGuard*> next_{nullptr};
};

}  // namespace leyden
