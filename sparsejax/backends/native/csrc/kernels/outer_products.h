// The register tile of the kernel's gradient. Unlike that of tile.h, it sums over the rows that it is given.
#pragma once

#include "kernels/tile.h"

namespace sparsejax {
namespace {

// The rows that the next products will read. A burst of prefetches would stall the arithmetic, so a tile fetches
// one line of them, a row at each of its steps.
template <class Stored>
struct ComingRows {
  const Stored *const *sources, *const *targets;
  int64_t inputs, outputs;
  int64_t pause = 0;                // tiles between two that fetch
  int64_t fetched = 0, waited = 0;  // numbers of each row, and tiles since the last line

  bool are_fetched() const { return fetched >= std::max(inputs, outputs); }
  bool are_due() const { return waited == pause && !are_fetched(); }
  void next_tile() {
    if (waited++ == pause) waited = 0, next_line();
  }
  void next_line() { fetched += 64 / sizeof(Stored); }

  SPARSEJAX_INLINE void fetch(int64_t row) const {
    __builtin_prefetch(sources[row] + std::min(fetched, inputs - 1));
    __builtin_prefetch(targets[row] + std::min(fetched, outputs - 1));
  }

  // For the rows or the lines that no tile has a step for.
  void fetch_rest(int64_t first_row, int64_t end_row) const {
    for (ComingRows rest = *this; !rest.are_fetched(); rest.next_line()) {
      for (int64_t row = first_row; row < end_row; ++row) rest.fetch(row);
    }
  }
};

// out[r * stride + j] += sum over k < steps of left[k][input + r] * right[k][column + j]
template <class Stored, class Factor>
struct OuterProducts {
  using T = Accumulator<Stored>;
  const T *const *left, *const *right;  // their numbers are `Factor`s
  int64_t steps, input, column;
  T* out;
  int64_t stride;

  // For `inputs` values of r and `vectors` vectors of j, which are at most a tile's.
  template <int kVectors = kTileVectors>
  SPARSEJAX_INLINE void add(int64_t inputs, int64_t vectors, ComingRows<Stored>& coming) {
    if constexpr (kVectors > 1) {
      if (vectors < kVectors) return add<kVectors - 1>(inputs, vectors, coming);
    }
    // A row is only an offset here, so a narrow tile can be as tall as the registers allow.
    add_rows<std::min(kTileRows * kTileVectors / kVectors, 16), kVectors>(inputs, coming);
  }

 private:
  template <int kRows, int kVectors>
  SPARSEJAX_INLINE void add_rows(int64_t rest, ComingRows<Stored>& coming) {
    for (; rest >= kRows; rest -= kRows, input += kRows, out += kRows * stride) {
      add_tile<kRows, kVectors>(coming);
      coming.next_tile();
    }
    if constexpr (kRows > 1) add_rows<(kRows > 8 ? 8 : kRows > 4 ? 4 : kRows / 2), kVectors>(rest, coming);
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void add_tile(const ComingRows<Stored>& rows) const {
    const OuterProducts self = *this;
    const ComingRows<Stored> coming = rows;
    Vector<T> sums[kRows][kVectors] = {};
    const auto add_step = [&](int64_t k) SPARSEJAX_INLINE_LAMBDA {
      const Factor* factors = reinterpret_cast<const Factor*>(opaque(self.left[k] + self.input));
      const T* others = opaque(self.right[k] + self.column);
      Vector<T> columns[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) columns[v] = load(others + v * kLanes<T>);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(sums[r][v], columns[v], factors[r]);
      }
    };
    T* row = self.out;
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r, row = opaque(row + self.stride)) prefetch(row, kVectors * kLanes<T>);
    if (!coming.are_due()) {
      for (int64_t k = 0; k < self.steps; ++k) add_step(k);
    } else {
      for (int64_t k = 0; k < self.steps; ++k) {
        for (int64_t i = 0; i < kStep<Factor>; ++i) coming.fetch(k * kStep<Factor> + i);
        add_step(k);
      }
    }
    row = self.out;
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r, row = opaque(row + self.stride)) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(row + v * kLanes<T>, load(row + v * kLanes<T>) + sums[r][v]);
    }
  }
};

}  // namespace
}  // namespace sparsejax
