// The register tile of the kernel's gradient. Unlike that of tile.h, it sums over the rows that it is given.
#pragma once

#include "kernels/tile.h"

namespace sparsejax {
namespace {

// out[r * stride + j] += sum over k < steps of left[k][input + r] * right[k][column + j]
template <class T, class Factor>
struct OuterProducts {
  const T *const *left, *const *right;  // their numbers are `Factor`s
  int64_t steps, input, column;
  T* out;
  int64_t stride;

  // For `inputs` values of r and `vectors` vectors of j, which are at most a tile's. It calls `between()` for each
  // tile.
  template <int kVectors = kTileVectors, class Between>
  SPARSEJAX_INLINE void add(int64_t inputs, int64_t vectors, Between& between) {
    if constexpr (kVectors > 1) {
      if (vectors < kVectors) return add<kVectors - 1>(inputs, vectors, between);
    }
    add_rows<tile_rows(kVectors), kVectors>(inputs, between);
  }

  // A row is only an offset here, so a narrow tile can be as tall as the registers allow.
  static constexpr int tile_rows(int64_t vectors) { return std::min<int>(kTileRows * kTileVectors / vectors, 16); }

 private:
  template <int kRows, int kVectors, class Between>
  SPARSEJAX_INLINE void add_rows(int64_t rest, Between& between) {
    for (; rest >= kRows; rest -= kRows, input += kRows, out += kRows * stride) {
      between();
      add_tile<kRows, kVectors>();
    }
    if constexpr (kRows > 1) add_rows<(kRows > 8 ? 8 : kRows > 4 ? 4 : kRows / 2), kVectors>(rest, between);
  }

  template <int kRows, int kVectors>
  SPARSEJAX_INLINE void add_tile() const {
    Vector<T> sums[kRows][kVectors] = {};
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) prefetch(out + r * stride, kVectors * kLanes<T>);
#pragma GCC unroll 2
    for (int64_t k = 0; k < steps; ++k) {
      const Factor* factors = reinterpret_cast<const Factor*>(left[k] + input);
      Vector<T> columns[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) columns[v] = load(right[k] + column + v * kLanes<T>);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(sums[r][v], columns[v], factors[r]);
      }
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      T* row = out + r * stride;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(row + v * kLanes<T>, load(row + v * kLanes<T>) + sums[r][v]);
    }
  }
};

}  // namespace
}  // namespace sparsejax
