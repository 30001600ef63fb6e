// The handler may interrupt any thread anywhere, so it takes no lock and allocates nothing: it uses lock-free
// atomics and plain system calls. POSIX does not list mmap as safe there, but on Linux and macOS it is such a call.
#include "runtime/mapping_guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <thread>

namespace leyden {
namespace {

const uintptr_t kPageBytes = sysconf(_SC_PAGESIZE);

// The living guards, as a linked list. Only those who change it take the mutex.
std::atomic<MappingGuard*> first_guard{nullptr};
std::mutex list_mutex;
std::atomic<int> list_readers{0};

struct sigaction previous_action;
std::atomic<bool> in_previous_handler{false};

static_assert(std::atomic<MappingGuard*>::is_always_lock_free && std::atomic<int>::is_always_lock_free &&
              std::atomic<bool>::is_always_lock_free);

uintptr_t page_start(uintptr_t address) { return address - address % kPageBytes; }
uintptr_t page_end(uintptr_t address) { return page_start(address + kPageBytes - 1); }

// A signal from `kill` or `raise` has no address.
bool was_sent(const siginfo_t& info) { return info.si_code <= 0 || info.si_code == SI_USER || info.si_code == SI_QUEUE; }

// Does what would have happened without any guard.
void pass_on(int number, siginfo_t* info, void* context) {
  const auto handler = previous_action.sa_handler;
  if (handler == SIG_IGN && was_sent(*info)) return;
  // A handler that was installed after ours, and then displaced by it, hands the signal back. That ends here.
  if (handler == SIG_DFL || handler == SIG_IGN || in_previous_handler.exchange(true)) {
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  if (previous_action.sa_flags & SA_SIGINFO)
    previous_action.sa_sigaction(number, info, context);
  else
    handler(number);
  in_previous_handler = false;
}

}  // namespace

MappingGuard::MappingGuard(const void* data, size_t bytes)
    : begin_(page_start(reinterpret_cast<uintptr_t>(data))),
      end_(bytes == 0 ? begin_ : page_end(reinterpret_cast<uintptr_t>(data) + bytes)) {
  const std::lock_guard lock(list_mutex);
  install_handler();
  next_ = first_guard.load();
  first_guard = this;
}

MappingGuard::~MappingGuard() {
  const std::lock_guard lock(list_mutex);
  std::atomic<MappingGuard*>* link = &first_guard;
  while (*link != this) link = &link->load()->next_;
  *link = next_.load();
  while (list_readers > 0) std::this_thread::yield();  // a handler on another thread may still be looking at this one
}

// Every new guard checks, since the program may have set a handler of its own meanwhile, as `faulthandler` does.
void MappingGuard::install_handler() {
  struct sigaction current = {};
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) return;
  previous_action = current;

  struct sigaction ours = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // not deferred: a handler may end by raising it again
  sigemptyset(&ours.sa_mask);
  if (sigaction(SIGBUS, &ours, nullptr) != 0) throw std::system_error(errno, std::generic_category(), "sigaction");
}

void MappingGuard::on_bus_error(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  ++list_readers;
  const bool replaced = !was_sent(*info) && replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr));
  --list_readers;
  if (!replaced) pass_on(number, info, context);
  errno = saved_errno;
}

// A file loses its tail, so the zeros reach from the faulting page to the end of the range. That also keeps them
// one mapping: page by page, scattered reads of a large file would pass the system's limit on mappings.
bool MappingGuard::replace_with_zeros(uintptr_t address) {
  const uintptr_t begin = page_start(address);
  uintptr_t end = begin;
  for (MappingGuard* guard = first_guard; guard; guard = guard->next_)
    if (guard->begin_ <= address && address < guard->end_) end = std::max(end, guard->end_);
  if (end == begin) return false;

  // Guards may share pages. All are told first, so that no thread can read zeros and then find its guard clean.
  for (MappingGuard* guard = first_guard; guard; guard = guard->next_)
    if (std::max(guard->begin_, begin) < std::min(guard->end_, end)) guard->faulted_ = true;
  void* const pages = reinterpret_cast<void*>(begin);
  return mmap(pages, end - begin, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED;
}

}  // namespace leyden
