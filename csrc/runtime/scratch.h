// Working memory that is kept between calls, so that a step allocates nothing once it is warm.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace leyden {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { release(); }

  // Room for `count` values, uninitialised. Pointers from earlier calls become invalid.
  template <class T>
  T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (kChecked ? bytes != bytes_ : bytes > bytes_) resize(kChecked ? bytes : bytes + bytes / 8);
    return static_cast<T*>(data_);
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kChecked = true;  // no slack in which an overrun could hide, and only blocks that ASan guards
#else
  static constexpr bool kChecked = false;
#endif
  static constexpr std::align_val_t kAlignment{64};
  static constexpr size_t kHugePagesFrom = 8 << 20;  // a tile writes to a page of each token's row

  // A large block is its own mapping: malloc would keep the blocks that it outgrew, and memory would depend on history.
  static bool mapped(size_t bytes) { return !kChecked && bytes >= 128 << 10; }

  void resize(size_t bytes) {
    release();
    void* data = mapped(bytes) ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
                               : ::operator new(bytes, kAlignment);
    if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    if (mapped(bytes) && bytes >= kHugePagesFrom) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    data_ = data;
    bytes_ = bytes;
  }

  void release() {
    if (mapped(bytes_))
      munmap(data_, bytes_);
    else
      ::operator delete(data_, kAlignment);
    data_ = nullptr;
    bytes_ = 0;
  }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace leyden
