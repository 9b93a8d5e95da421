// Arithmetic on sizes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparsejax {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The remainder that is never negative.
inline int64_t modulo(int64_t a, int64_t b) { return a % b < 0 ? a % b + b : a % b; }

// For factors below 2^32. Counts stop at the greatest that a result can hold.
inline int64_t saturating_product(int64_t a, int64_t b) {
  return static_cast<int64_t>(std::min<uint64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b), INT32_MAX));
}

}  // namespace sparsejax
