// Max pooling, and its gradient. A winner is the input row that a maximum came from, or -1.
#pragma once

#include "kernels/walk.h"

namespace sparsejax {
namespace {

// As many rows as a Vector<T> has numbers.
template <class T>
using RowVector = std::conditional_t<std::is_same_v<T, double>, HalfIntegers, Integers>;

template <class T>
SPARSEJAX_INLINE RowVector<T> load_rows(const void* from, int64_t size = kLanes<T>) {
  RowVector<T> rows = {};
  size >= kLanes<T> ? std::memcpy(&rows, from, sizeof rows) : std::memcpy(&rows, from, size * sizeof(int32_t));
  return rows;
}

// A block's row holds the maxima and then the winners.
template <class Stored>
struct MaxPool : Rowwise<Stored, Accumulator<Stored>> {
  using T = Accumulator<Stored>;
  using Mask = decltype(Vector<T>{} < Vector<T>{});
  Side source;
  int32_t* winners;
  T gain;

  static void run(const Problem& p, const void* features, bool faulty, void* out, int32_t* winners,
                  const Workers& workers) {
    const int64_t channels = p.inputs(), row_bytes = channels * sizeof(Stored);
    const MaxPool pool{
        {static_cast<const Stored*>(features), channels, 2 * round_up(channels, kLanes<T>), 0, out, row_bytes},
        p.source,
        winners,
        faulty ? T(NAN) : 1};
    Walk<MaxPool>(p, pool, workers).run();
  }

  void clear(int64_t row, int64_t count) const {
    Rowwise<Stored, T>::clear(row, count);
    if (winners) std::fill_n(winners + row * this->inputs, count * this->inputs, -1);
  }

  SPARSEJAX_INLINE void start(T* sums, int64_t) const {
    const RowVector<T> none = RowVector<T>{} - 1;
    for (int64_t i = 0, half = this->stride / 2; i < half; i += kLanes<T>) {
      store(sums + i, Vector<T>{});
      std::memcpy(sums + half + i, &none, sizeof none);
    }
  }

  __attribute__((noinline)) void add(const Chunk<Stored, T> chunk, T*) const {
    const Side side = source;
    const int64_t channels = this->inputs, half = this->stride / 2;
    for (int64_t pair = 0; pair < chunk.size; ++pair) {
      if (pair + kPrefetchPairs < chunk.size) prefetch(chunk.sources[pair + kPrefetchPairs], channels);
      const Stored* from = chunk.sources[pair];
      T* to = chunk.targets[pair];
      const RowVector<T> row = RowVector<T>{} + side.rows[side.slots[chunk.first + pair]];
      for (int64_t i = 0; i < channels; i += kLanes<T>) {
        const Vector<T> value = load_some(from + i, channels - i), best = load(to + i);
        RowVector<T> rows = load_rows<T>(to + half + i);
        // A tie keeps the earlier tap, and the first NaN wins.
        const Mask wins = __builtin_convertvector(rows < 0, Mask) | (~(value <= best) & (best == best));
        store(to + i, wins ? value : best);
        rows = __builtin_convertvector(wins, RowVector<T>) ? row : rows;
        std::memcpy(to + half + i, &rows, sizeof rows);
      }
    }
  }

  SPARSEJAX_INLINE void finish(T* sums, int64_t row) const {
    const int64_t channels = this->inputs, half = this->stride / 2;
    for (int64_t i = 0; i < channels; i += kLanes<T>) {
      store(sums + i, load(sums + i) * gain);
      if (!winners) continue;
      int32_t* to = winners + row * channels + i;
      channels - i >= kLanes<T> ? std::memcpy(to, sums + half + i, sizeof(RowVector<T>))
                                : std::memcpy(to, sums + half + i, (channels - i) * sizeof(int32_t));
    }
    narrow(sums, static_cast<Stored*>(this->out) + row * channels, channels);
  }
};

// Runs on the reversed edges: each target sums the channels of the sources that it won.
template <class Stored>
struct Unpool : Rowwise<Stored, Accumulator<Stored>> {
  using T = Accumulator<Stored>;
  using Mask = decltype(Vector<T>{} < Vector<T>{});
  Side target;
  const int32_t* winners;
  T gain;

  static void run(const Problem& p, const void* values, const int32_t* winners, bool faulty, void* out,
                  const Workers& workers) {
    const int64_t channels = p.inputs(), row_bytes = channels * sizeof(Stored);
    const Unpool unpool{
        {static_cast<const Stored*>(values), channels, round_up(channels, kLanes<T>), 0, out, row_bytes},
        p.target,
        winners,
        faulty ? T(NAN) : 1};
    Walk<Unpool>(p, unpool, workers).run();
  }

  SPARSEJAX_INLINE void start(T* sums, int64_t) const {
    for (int64_t i = 0; i < this->stride; i += kLanes<T>) store(sums + i, Vector<T>{});
  }

  __attribute__((noinline)) void add(const Chunk<Stored, T> chunk, T*) const {
    const Unpool self = *this;
    for (int64_t pair = 0; pair < chunk.size; ++pair) {
      const Stored* from = chunk.sources[pair];
      const int32_t* rows = self.winners + (from - self.features);
      const int32_t row = self.target.rows[self.target.slots[chunk.first + pair]];
      T* to = chunk.targets[pair];
      for (int64_t i = 0; i < self.inputs; i += kLanes<T>) {
        const Mask won = __builtin_convertvector(load_rows<T>(rows + i, self.inputs - i) == row, Mask);
        store(to + i, load(to + i) + (won ? load_some(from + i, self.inputs - i) : Vector<T>{}));
      }
    }
  }

  SPARSEJAX_INLINE void finish(T* sums, int64_t row) const {
    for (int64_t i = 0; i < this->stride; i += kLanes<T>) store(sums + i, load(sums + i) * gain);
    narrow(sums, static_cast<Stored*>(this->out) + row * this->inputs, this->inputs);
  }
};

}  // namespace
}  // namespace sparsejax
