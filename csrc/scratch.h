// Working memory that is kept between calls, so that a step allocates nothing once it is warm.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

namespace leyden {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }

  // Room for `count` values, uninitialised. Pointers from earlier calls become invalid.
  template <class T>
  T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
#if defined(__SANITIZE_ADDRESS__)
    if (bytes != bytes_) resize(bytes);  // no slack in which an overrun could hide
#else
    if (bytes > bytes_) resize(bytes + bytes / 8);
#endif
    return static_cast<T*>(data_);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  void resize(size_t bytes) {
    void* data = ::operator new(bytes, kAlignment);
    ::operator delete(data_, kAlignment);
    data_ = data;
    bytes_ = bytes;
  }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace leyden
