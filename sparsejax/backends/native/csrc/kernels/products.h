// Multiplies a chunk's input rows by its tap's matrix, in register tiles.
#pragma once

#include "kernels/tile.h"
#include "kernels/walk.h"

namespace sparsejax {
namespace {

// A kernel in the order that the tiles read it: [tap][group][panel][step][panel's columns]. A step is one input
// channel, or as many int8 ones as a word holds.
template <class Stored>
struct Panels {
  using T = Accumulator<Stored>;
  static constexpr bool kIntegers = std::is_same_v<Stored, int8_t>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;

  PaddedRow<Stored> row;
  int64_t group_inputs, depth, inputs, staged_stride;  // the last three count steps
  T* weights = nullptr;

  explicit Panels(const Problem& p)
      : row(p, p.outputs()),
        group_inputs(p.group_inputs),
        depth(kIntegers ? ceil_div(group_inputs, kCodesInWord) : group_inputs),
        inputs(p.groups * depth),
        staged_stride(round_up(inputs, kLanes<T>)) {}

  // An integer panel ends with one more step: the sums that its tiles start from.
  int64_t panel_steps() const { return depth + kIntegers; }
  int64_t tap_size() const { return panel_steps() * row.stride; }
  int64_t spare() const { return kTileRows * staged_stride; }

  // Calls `visit(from, width)` for each panel in order, with the kernel's entry for its first input and column.
  template <class Visit>
  void for_each_panel(const Problem& p, const Stored* kernel, Visit visit) const {
    for (int64_t tap = 0; tap < p.taps; ++tap, kernel += group_inputs * p.outputs()) {
      for (int64_t group = 0; group < row.groups; ++group) {
        for (int64_t column = 0; column < row.group_size; column += kPanel) {
          visit(kernel + group * row.group_size + column, std::min(kPanel, row.group_size - column));
        }
      }
    }
  }

  // The row as the tiles read it: in place if it can be, and otherwise converted into `spare`.
  template <class Source>
  SPARSEJAX_INLINE const T* staged(const Source* source, T* spare) const {
    if constexpr (std::is_same_v<Source, T>) return source;
    widen(source, spare, inputs);
    return spare;
  }

  // Adds each pair's product, times its entry of any `scales`, to its target.
  template <class Source>
  __attribute__((noinline)) void add_products(const Chunk<Source, T>& chunk, const T* scales, T* spare) const {
    const Panels self = *this;
    const Source* const* sources = chunk.sources;
    T* const* targets = chunk.targets;
    const T* tap_weights = weights + chunk.tap * tap_size();
    const int64_t pairs = chunk.size;
    // Each panel fetches a share of the coming rows, since a burst of prefetches would stall the arithmetic.
    const int64_t share =
        round_up(ceil_div(inputs, row.groups * ceil_div(row.group_stride, kPanel)), 64 / sizeof(Source));
    for (int64_t pair = 0, rows; pair < pairs; pair += rows) {
      // The last two tiles are evened out, since one of a row or two cannot hide its latency.
      const int64_t rest = pairs - pair;
      rows = rest >= 2 * kTileRows ? kTileRows : rest > kTileRows ? rest / 2 : rest;
      const int64_t ahead = pair + kPrefetchPairs, ahead_end = std::min(ahead + rows, pairs);
      int64_t fetched = 0;
      const T* left[kTileRows] = {};
      for (int64_t r = 0; r < rows; ++r) left[r] = self.staged(sources[pair + r], spare + r * self.staged_stride);
      const T* panel = tap_weights;
      for (int64_t group = 0; group < self.row.groups; ++group) {
        for (int64_t column = 0; column < self.row.group_stride; column += kPanel) {
          const int64_t width = std::min(kPanel, self.row.group_stride - column);
          const int64_t wanted = std::min(share, self.inputs - fetched);
          for (int64_t i = ahead; wanted && i < ahead_end; ++i) prefetch(sources[i] + fetched, wanted);
          fetched += wanted;
          multiply(rows, width / kLanes<T>,
                   Tile<T>{left, group * self.depth, 1, panel, width, self.depth, &targets[pair],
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

// Packs a kernel whose steps are single channels, widened to the accumulator's type.
template <class Stored>
Scratch<Accumulator<Stored>> pack_widened(const Problem& p, const void* kernel, Panels<Stored>& panels) {
  Scratch<Accumulator<Stored>> packed(p.taps * p.group_inputs * panels.row.stride);
  Accumulator<Stored>* to = panels.weights = packed.data();
  panels.for_each_panel(p, static_cast<const Stored*>(kernel), [&](const Stored* from, int64_t width) {
    for (int64_t input = 0; input < p.group_inputs; ++input, to += round_up(width, kLanes<Stored>)) {
      widen(from + input * p.outputs(), to, width);
    }
  });
  return packed;
}

}  // namespace
}  // namespace sparsejax
