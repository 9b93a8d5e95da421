// The register tile beneath the kernels that multiply.
#pragma once

#include "isa/codes.h"
#include "kernels/vector.h"

namespace sparsejax {
namespace {

// out[r][column + j] += scales[r] * sum over k < depth of left[r][offset + k * left_step] * right[k * right_step + j]
// For integers a factor is a `CodeWord`, sums start from step `depth` of `right`, and there are no scales.
template <class T, class Factor = T>
struct Tile {
  const Factor* const* left;
  int64_t offset, left_step;
  const T* right;
  int64_t right_step, depth;
  T* const* out;
  int64_t column;
  const T* scales = nullptr;
};

// The same pointer, as one that the compiler knows nothing of. It then reads `pointer[constant]` by a displacement, and
// does not keep a register for each constant.
template <class T>
SPARSEJAX_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class T>
SPARSEJAX_INLINE Vector<T> multiply_add(Vector<T> sums, Vector<T> columns, T factor) {
  return sums + columns * factor;
}

template <int kRows, int kVectors, class T, class Factor>
SPARSEJAX_INLINE void multiply_fixed(const Tile<T, Factor>& tile) {
  Vector<T> sums[kRows][kVectors] = {};
  const Factor* left[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    left[r] = opaque(tile.left[r] + tile.offset);
    prefetch(opaque(tile.out[r] + tile.column), kVectors * kLanes<T>);
    if constexpr (std::is_same_v<Factor, AnyCodes> && AnyCodes::kOffset) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load(tile.right + tile.depth * tile.right_step + v * kLanes<T>);
    }
  }
  const T* right = tile.right;
#pragma GCC unroll 4
  for (int64_t k = 0, at = 0; k < tile.depth; ++k, at += tile.left_step, right += tile.right_step) {
    Vector<T> columns[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(sums[r][v], columns[v], left[r][at]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    T* out = opaque(tile.out[r] + tile.column);
    const T scale = std::is_integral_v<T> || !tile.scales ? 1 : tile.scales[r];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(out + v * kLanes<T>, plus(load(out + v * kLanes<T>), sums[r][v] * scale));
  }
}

template <int kRows, int kVectors, class T, class Factor>
SPARSEJAX_INLINE void multiply_rows(int64_t vectors, const Tile<T, Factor>& tile) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_rows<kRows, kVectors - 1>(vectors, tile);
  }
  multiply_fixed<kRows, kVectors>(tile);
}

// The last two tiles are evened out, since one of a row or two cannot hide its latency.
SPARSEJAX_INLINE int64_t next_tile_rows(int64_t rest) {
  return rest >= 2 * kTileRows ? kTileRows : rest > kTileRows ? rest / 2 : rest;
}

// Multiplies the first `rows` rows by `vectors` vectors of columns, or as many of each as a tile holds.
template <int kRows = kTileRows, class T, class Factor>
SPARSEJAX_INLINE void multiply(int64_t rows, int64_t vectors, const Tile<T, Factor>& tile) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply<kRows - 1>(rows, vectors, tile);
  }
  multiply_rows<kRows, kTileVectors>(vectors, tile);
}

}  // namespace
}  // namespace sparsejax
