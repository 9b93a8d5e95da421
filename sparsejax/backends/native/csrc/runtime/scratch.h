// Scratch buffers.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#include "runtime/pages.h"

namespace sparsejax {

// An uninitialised array that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : data_(static_cast<T*>(::operator new(bytes(size), kAlignment))) {
    prefer_huge_pages(data_.get(), size * sizeof(T));
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{64};

  static size_t bytes(int64_t size) {
    if (static_cast<uint64_t>(size) > PTRDIFF_MAX / sizeof(T)) throw std::bad_alloc();
    return size * sizeof(T);
  }

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace sparsejax
