// Multiplies a chunk's input rows by its tap's matrix, in register tiles.
#pragma once

#include "kernels/tile.h"
#include "kernels/transpose.h"
#include "kernels/walk.h"

namespace sparsejax {
namespace {

// A kernel in the order that the tiles read it: [tap][group][panel][step][panel's columns]. A step is one input
// channel, or as many int8 or bfloat16 ones as a word holds.
template <class Stored>
struct Panels {
  using T = Accumulator<Stored>;
  static constexpr bool kIntegers = std::is_same_v<Stored, int8_t>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;
  static constexpr int64_t kNarrow = 64;  // steps and columns

  template <class Source>
  using Factor = std::conditional_t<kIntegers || std::is_same_v<Source, BfloatWord>, Source, T>;

  PaddedRow<Stored> row;
  int64_t group_inputs, depth, inputs, staged_stride;  // the last three count steps
  T* weights = nullptr;

  explicit Panels(const Problem& p, int64_t step_channels = 1)
      : row(p, p.outputs()),
        group_inputs(p.group_inputs),
        depth(ceil_div(group_inputs, step_channels)),
        inputs(p.groups * depth),
        staged_stride(round_up(inputs, kLanes<T>)) {}

  // An integer panel ends with one more step: the sums that its tiles start from.
  int64_t panel_steps() const { return depth + kIntegers; }
  int64_t tap_size() const { return panel_steps() * row.stride; }
  int64_t spare() const { return kTileRows * staged_stride; }

  // Calls `visit(group, column, width)` for each of a tap's panels, in order.
  template <class Visit>
  void for_each_panel(Visit visit) const {
    for (int64_t group = 0; group < row.groups; ++group) {
      for (int64_t column = 0; column < row.group_size; column += kPanel) {
        visit(group, column, std::min(kPanel, row.group_size - column));
      }
    }
  }

  // The row as the tiles read it: in place if it can be, and otherwise converted into `spare`.
  template <class Source>
  SPARSEJAX_INLINE const Factor<Source>* staged(const Source* source, [[maybe_unused]] T* spare) const {
    if constexpr (std::is_same_v<Source, Factor<Source>>) {
      return source;
    } else {
      widen(source, spare, inputs);
      return spare;
    }
  }

  // A narrow layer has so little arithmetic that choosing each tile's shape would cost as much. If its panels are all
  // alike, this takes its whole tiles but the last, and returns how many pairs that was.
  template <int kVectors = kTileVectors, class Source>
  SPARSEJAX_INLINE int64_t add_narrow(const Chunk<Source, T>& chunk, const T* scales, T* spare) const {
    constexpr int64_t kWidth = kVectors * kLanes<T>;
    if constexpr (kVectors > 1) {
      if (row.stride < kWidth) return add_narrow<kVectors - 1>(chunk, scales, spare);
    }
    if (row.groups > 1 || row.stride % kWidth || std::max(inputs, row.stride) > kNarrow) return 0;
    const Panels self = *this;
    const Chunk<Source, T> own = chunk;
    const T* tap_weights = weights + chunk.tap * tap_size();
    int64_t pair = 0;
    for (; pair + 2 * kTileRows <= own.size; pair += kTileRows) {
      const Factor<Source>* left[kTileRows];
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        prefetch(own.sources[std::min(pair + kPrefetchPairs + r, own.size - 1)], self.inputs);
        left[r] = self.staged(own.sources[pair + r], spare + r * self.staged_stride);
      }
      for (int64_t column = 0; column < self.row.stride; column += kWidth) {
        multiply_fixed<kTileRows, kVectors>(
            Tile<T, Factor<Source>>{left, 0, 1, tap_weights + column * self.panel_steps(), kWidth, self.depth,
                                    own.targets + pair, column, scales ? scales + pair : nullptr});
      }
    }
    return pair;
  }

  // Adds each pair's product, times its entry of any `scales`, to its target.
  template <class Source>
  __attribute__((noinline)) void add_products(const Chunk<Source, T>& chunk, const T* scales, T* spare) const {
    const Panels self = *this;
    const Source* const* sources = chunk.sources;
    T* const* targets = chunk.targets;
    const T* tap_weights = weights + chunk.tap * tap_size();
    const int64_t pairs = chunk.size, done = add_narrow(chunk, scales, spare);
    // Each panel fetches a share of the coming rows, since a burst of prefetches would stall the arithmetic.
    const int64_t share =
        round_up(ceil_div(inputs, row.groups * ceil_div(row.group_stride, kPanel)), 64 / sizeof(Source));
    for (int64_t pair = done, rows; pair < pairs; pair += rows) {
      rows = next_tile_rows(pairs - pair);
      const int64_t ahead = pair + kPrefetchPairs, ahead_end = std::min(ahead + rows, pairs);
      int64_t fetched = 0;
      const Factor<Source>* left[kTileRows] = {};
      for (int64_t r = 0; r < rows; ++r) left[r] = self.staged(sources[pair + r], spare + r * self.staged_stride);
      const T* panel = tap_weights;
      for (int64_t group = 0; group < self.row.groups; ++group) {
        for (int64_t column = 0; column < self.row.group_stride; column += kPanel) {
          const int64_t width = std::min(kPanel, self.row.group_stride - column);
          const int64_t wanted = std::min(share, self.inputs - fetched);
          for (int64_t i = ahead; wanted && i < ahead_end; ++i) prefetch(sources[i] + fetched, wanted);
          fetched += wanted;
          multiply(rows, width / kLanes<T>,
                   Tile<T, Factor<Source>>{left, group * self.depth, 1, panel, width, self.depth, &targets[pair],
                                           group * self.row.group_stride + column, scales ? scales + pair : nullptr});
          panel += self.panel_steps() * width;
        }
      }
    }
  }

  // The same for a depthwise kernel, whose panels hold one factor for each channel.
  __attribute__((noinline)) void add_depthwise(const Chunk<Stored, T>& chunk, const T* scales) const {
    const Stored* const* sources = chunk.sources;
    T* const* targets = chunk.targets;
    const T* factors = weights + chunk.tap * row.stride;
    const int64_t pairs = chunk.size, channels = inputs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (pair + kPrefetchPairs < pairs) prefetch(sources[pair + kPrefetchPairs], channels);
      const Stored* source = sources[pair];
      T *target = targets[pair], scale = scales ? scales[pair] : 1;
      for (int64_t i = 0; i < channels; i += kLanes<T>) {
        store(target + i, plus(load(target + i), scale * load_some(source + i, channels - i) * load(factors + i)));
      }
    }
  }
};

// Runs `pack(tap's matrix, its panels)` for each tap, and makes the result the weights of `panels`.
template <class Stored, class Pack>
Scratch<Accumulator<Stored>> pack_taps(const Problem& p, const void* kernel, int64_t tap_size, Panels<Stored>& panels,
                                       const Workers& workers, Pack pack) {
  constexpr int64_t kTaskNumbers = 1 << 15;
  Scratch<Accumulator<Stored>> packed(p.taps * tap_size);
  const int64_t taps = ceil_div(kTaskNumbers, tap_size);
  workers.run(ceil_div(p.taps, taps), [&](int64_t task, int64_t) {
    for (int64_t tap = task * taps; tap < std::min(task * taps + taps, p.taps); ++tap) {
      pack(static_cast<const Stored*>(kernel) + tap * p.group_inputs * p.outputs(), &packed[tap * tap_size]);
    }
  });
  panels.weights = packed.data();
  return packed;
}

// Fills a panel of `step` columns from `width` rows, `stride` apart, of the matrix of the way back.
template <class Stored>
void pack_flipped(const Stored* from, int64_t stride, int64_t depth, int64_t width, int64_t step,
                  Accumulator<Stored>* to) {
  for (int64_t first = 0; first < depth; first += kLanes<Stored>) {
    const int64_t size = std::min(kLanes<Stored>, depth - first);
    for (int64_t column = 0; column < step; column += kLanes<Stored>) {
      Vector<Stored> square[kLanes<Stored>];
      for (int64_t i = 0; i < kLanes<Stored>; ++i) {
        square[i] = column + i < width ? load_some(from + (column + i) * stride + first, size) : Vector<Stored>{};
      }
      transpose(square);
      for (int64_t i = 0; i < size; ++i) store(to + (first + i) * step + column, square[i]);
    }
  }
}

// Packs a kernel whose steps are single channels, widened to the accumulator's type, or else words of two.
template <class Stored, class Source = Stored>
Scratch<Accumulator<Stored>> pack_steps(const Problem& p, const void* kernel, Panels<Stored>& panels,
                                        const Workers& workers) {
  constexpr bool kWords = std::is_same_v<Source, BfloatWord>;
  using Step = std::conditional_t<kWords, float, Stored>;  // on the way back, a word's numbers are already neighbours
  const int64_t depth = panels.depth, outputs = p.outputs();
  const auto pack = [&](const Stored* matrix, Accumulator<Stored>* to) {
    panels.for_each_panel([&](int64_t group, int64_t column, int64_t width) {
      const int64_t step = round_up(width, kLanes<Stored>);
      const Stored* from = matrix + group * p.group_outputs + column;
      if (p.flipped && !p.depthwise()) {
        const Step* rows = reinterpret_cast<const Step*>(matrix) + column * panels.inputs + group * depth;
        pack_flipped(rows, panels.inputs, depth, width, step, to);
      } else if constexpr (kWords) {
        for (int64_t i = 0; i < depth; ++i)
          join(from + 2 * i * outputs, from + (2 * i + 1) * outputs, to + i * step, width);
      } else {
        for (int64_t i = 0; i < depth; ++i) widen(from + i * outputs, to + i * step, width);
      }
      to += depth * step;
    });
  };
  return pack_taps(p, kernel, depth * panels.row.stride, panels, workers, pack);
}

}  // namespace
}  // namespace sparsejax
