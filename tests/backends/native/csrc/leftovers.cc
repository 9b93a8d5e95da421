// Fills each new `Scratch` with the fuzzer's leftovers. Nothing else asks for an alignment.
#include "fuzz.h"

void* operator new(size_t size, std::align_val_t alignment) {
  void* data;
  if (posix_memalign(&data, static_cast<size_t>(alignment), size)) throw std::bad_alloc();
  return std::memset(data, sparsejax::leftover, size);
}

void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
