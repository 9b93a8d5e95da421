// The blocks that attention works on, and the arithmetic on them.
//
// The slots that a task owns lie along the vectors. So a softmax never adds across a vector, and a head of any depth
// fills them.
#pragma once

#include "kernels/vector.h"

namespace sparsejax {
namespace {

constexpr int64_t kFloatLanes = kLanes<float>;
constexpr int64_t kOwnSlots = std::max<int64_t>(32, kTileVectors* kFloatLanes), kOwnVectors = kOwnSlots / kFloatLanes;
constexpr int64_t kOtherSlots = 64;
constexpr int kProductRows = 4;  // it divides `kOtherSlots`, and the lanes of any vector

// Rows of `kOwnSlots` numbers: one for each channel of a head, or for each of the other slots.
struct Columns {
  float* data;

  float* row(int64_t r) const { return data + r * kOwnSlots; }
  SPARSEJAX_INLINE Floats get(int64_t r, int64_t v) const { return load(row(r) + v * kFloatLanes); }
  SPARSEJAX_INLINE void set(int64_t r, int64_t v, Floats to) const { store(row(r) + v * kFloatLanes, to); }
};

// One head of the other slots, a row for each.
struct Rows {
  float* data;
  int64_t stride;  // whole vectors

  float* row(int64_t r) const { return data + r * stride; }
};

// out[r] is, or grows by, the sum over k of left[r * row_step + k * step] * right[k]. It rounds `rows` up.
template <bool kAdds>
void combine_columns(Columns out, int64_t rows, const float* left, int64_t row_step, int64_t step, Columns right,
                     int64_t depth) {
  for (int64_t first = 0; first < rows; first += kProductRows) {
    for (int64_t at = 0; at < kOwnVectors; at += kTileVectors) {
      Floats sums[kProductRows][kTileVectors] = {};
      const float* factors = left + first * row_step;
      for (int64_t k = 0; k < depth; ++k, factors += step) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          const Floats column = right.get(k, at + v);
#pragma GCC unroll 4
          for (int r = 0; r < kProductRows; ++r) sums[r][v] += column * factors[r * row_step];
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kProductRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          out.set(first + r, at + v, kAdds ? out.get(first + r, at + v) + sums[r][v] : sums[r][v]);
        }
      }
    }
  }
}

// For x that is not much above 0. It is exactly 0 below -88, and keeps a NaN.
SPARSEJAX_INLINE Floats exponential(Floats x) {
  constexpr float kRounds = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the lowest bits
  x = x < -88.0f ? Floats{} - 88.0f : x;
  const Floats rounded = x * 1.44269504f + kRounds, rest = x - (rounded - kRounds) * 0.693147181f;
  // Fitted to exp on ±ln(2)/2, where it is within 2e-7.
  Floats sum = rest * 0.00829032004f + 0.041897998f;
  sum = sum * rest + 0.166676366f;
  sum = sum * rest + 0.49999149f;
  sum = sum * rest + 0.999999707f;
  return (sum * rest + 1.0f) * Floats(Words(rounded) << 23);
}

}  // namespace
}  // namespace sparsejax
