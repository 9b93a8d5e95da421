// Transposes a square of vectors in registers.
#pragma once

#include "kernels/vector.h"

namespace sparsejax {
namespace {

// Takes numbers from `a` and `b` in turn, from the lane `kFirst` on.
template <size_t kFirst, class Numbers, size_t... kLane>
SPARSEJAX_INLINE Numbers interleaved(Numbers a, Numbers b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...});
#endif
}

template <class Numbers, size_t kSize>
SPARSEJAX_INLINE void transpose(Numbers (&square)[kSize]) {
  constexpr size_t kHalf = kSize / 2;
#pragma GCC unroll 4
  for (size_t done = 1; done < kSize; done *= 2) {
    Numbers mixed[kSize];
#pragma GCC unroll 8
    for (size_t i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleaved<0>(square[i], square[kHalf + i], std::make_index_sequence<kSize>{});
      mixed[2 * i + 1] = interleaved<kHalf>(square[i], square[kHalf + i], std::make_index_sequence<kSize>{});
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kSize; ++i) square[i] = mixed[i];
  }
}

}  // namespace
}  // namespace sparsejax
