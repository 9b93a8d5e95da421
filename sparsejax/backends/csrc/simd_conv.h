// The gather-matmul-scatter. A task owns a block of target slots and sums it in cache, tap by tap, reading
// inputs in place. Each row's sum has one order whatever the blocks and threads, so the bits never change.
#pragma once

#include "simd_tile.h"

namespace sparsejax {
namespace {

template <class Stored>
class Conv {
  using T = Accumulator<Stored>;
  static constexpr bool kConverts = !std::is_same_v<Stored, T>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;
  static constexpr int64_t kBlockBytes = 192 << 10;
  static constexpr int64_t kStripesEach = 48;  // for each thread
  static constexpr int64_t kPrefetchPairs = 2 * kTileRows;

  // One tap's pairs within a block.
  struct Pairs {
    Scratch<const Stored*> sources;
    Scratch<T*> targets;
    int64_t size;
  };

  struct Worker {
    Scratch<T> sums, widened;
    Scratch<int64_t> cursors;  // each tap's next pair
    Pairs now, next;
  };

 public:
  Conv(const Problem& problem, const void* features, const void* kernel, const void* bias, void* out,
       const Workers& workers)
      : p_(problem),
        workers_(workers),
        features_(static_cast<const Stored*>(features)),
        kernel_(static_cast<const Stored*>(kernel)),
        out_(static_cast<Stored*>(out)),
        row_(problem, problem.outputs()),
        widened_stride_(round_up(problem.inputs(), kLanes<T>)),
        block_(block_size()),
        weights_(problem.taps * problem.group_inputs * row_.stride),
        bias_(row_.stride) {
    PaddedRow<T>(problem, problem.outputs()).read(static_cast<const T*>(bias), bias_.data());
  }

  void run() {
    // A task is a stripe of blocks, so that it searches each tap's pairs once. Padding gets stripes of its own.
    const int64_t blocks = ceil_div(p_.active_targets, block_), padding = p_.target.capacity - p_.active_targets;
    const int64_t stripes = std::min(ceil_div(blocks, 2), kStripesEach * workers_.size());
    const int64_t padding_stripes = std::min(ceil_div(padding, block_), kStripesEach * workers_.size());
    for (int64_t i = 0; i < std::min(workers_.size(), stripes + padding_stripes); ++i) {
      scratch_.push_back({Scratch<T>(block_ * row_.stride), Scratch<T>(kTileRows * widened_stride_),
                          Scratch<int64_t>(p_.taps), no_pairs(), no_pairs()});
    }
    for (int64_t tap = 0; tap < p_.taps; ++tap) pack_weights(tap);
    workers_.run(stripes + padding_stripes, [&](int64_t task, int64_t worker) {
      if (task < stripes) return run_stripe(blocks * task / stripes, blocks * (task + 1) / stripes, scratch_[worker]);
      clear_padding(padding * (task - stripes) / padding_stripes, padding * (task - stripes + 1) / padding_stripes);
    });
  }

 private:
  int64_t block_size() const {
    int64_t cached = std::clamp<int64_t>(kBlockBytes / (row_.stride * sizeof(T)), 128, 2048);
    int64_t balanced = std::max<int64_t>(ceil_div(p_.active_targets, 8 * workers_.size()), 128);
    return std::min({cached, balanced, p_.target.capacity});
  }

  Pairs no_pairs() const { return {Scratch<const Stored*>(block_), Scratch<T*>(block_), 0}; }

  // Lays a tap out as [group][panel][input][panel's columns], the order in which the tiles read it.
  void pack_weights(int64_t tap) {
    const Stored* from = kernel_ + tap * p_.group_inputs * p_.outputs();
    T* to = weights_.data() + tap * p_.group_inputs * row_.stride;
    for (int64_t group = 0; group < row_.groups; ++group) {
      for (int64_t column = 0; column < row_.group_size; column += kPanel) {
        const int64_t width = std::min(kPanel, row_.group_size - column);
        for (int64_t input = 0; input < p_.group_inputs; ++input, to += round_up(width, kLanes<T>)) {
          widen(from + input * p_.outputs() + group * row_.group_size + column, to, width);
        }
      }
    }
  }

  __attribute__((noinline)) void run_stripe(int64_t first_block, int64_t end_block, Worker& worker) const {
    for (int64_t tap = 0; tap < p_.taps; ++tap) worker.cursors[tap] = p_.first_pair(tap, first_block * block_);
    for (int64_t block = first_block; block < end_block; ++block) {
      const int64_t first = block * block_, size = std::min(block_, p_.active_targets - first);
      find_pairs(0, first, size, worker);
      start_sums(size, worker.sums.data());
      for (int64_t tap = 0; tap < p_.taps; ++tap) {
        // Looking one tap ahead gives its first rows time to arrive.
        std::swap(worker.now, worker.next);
        if (tap + 1 < p_.taps) find_pairs(tap + 1, first, size, worker);
        const T* weights = weights_.data() + tap * p_.group_inputs * row_.stride;
        p_.depthwise() ? add_depthwise(weights, worker) : add_products(weights, worker);
      }
      write_rows(first, size, worker.sums.data());
    }
  }

  __attribute__((noinline)) void find_pairs(int64_t tap, int64_t first, int64_t size, Worker& worker) const {
    const Side source = p_.source;
    const int32_t* target_slots = p_.target.slots;
    const int64_t inputs = p_.inputs(), stride = row_.stride;
    const Stored *features = features_, **sources = worker.next.sources.data();
    T *sums = worker.sums.data(), **targets = worker.next.targets.data();
    int64_t pair = worker.cursors[tap], found = 0;
    for (const int64_t end = std::min(p_.end_of(tap), pair + size); pair < end; ++pair) {
      const int64_t target = target_slots[pair] - first;
      if (target >= size) break;
      const int64_t row = source.row(source.slots[pair]);
      if (row < 0 || target < 0) continue;
      sources[found] = features + row * inputs;
      targets[found++] = sums + target * stride;
    }
    worker.cursors[tap] = pair;
    worker.next.size = found;
    for (int64_t i = 0; i < std::min(found, kPrefetchPairs); ++i) prefetch(sources[i], inputs);
    if (tap + 1 == p_.taps) return;
    // Too many lists are read at once for the hardware to follow them.
    const int64_t upcoming = worker.cursors[tap + 1];
    const int64_t ahead = std::min<int64_t>(p_.end_of(tap + 1) - upcoming, 64);
    prefetch(source.slots + upcoming, ahead);
    prefetch(target_slots + upcoming, ahead);
  }

  __attribute__((noinline)) void start_sums(int64_t size, T* sums) const {
    const T* bias = bias_.data();
    for (int64_t i = 0, stride = row_.stride; i < size; ++i, sums += stride) {
      for (int64_t j = 0; j < stride; j += kLanes<T>) store(sums + j, load(bias + j));
    }
  }

  __attribute__((noinline)) void write_rows(int64_t first, int64_t size, const T* sums) const {
    const Side target = p_.target;
    const PaddedRow<Stored> layout = row_;
    const int64_t outputs = p_.outputs();
    Stored* out = out_;
    for (int64_t i = 0; i < size; ++i) {
      if (const int64_t row = target.row(first + i + kPrefetchPairs); row >= 0) prefetch(out + row * outputs, outputs);
      if (const int64_t row = target.row(first + i); row >= 0)
        layout.write(sums + i * layout.stride, out + row * outputs);
    }
  }

  // Padding rows are mostly consecutive, and one long memset is much faster than many short ones.
  void clear_padding(int64_t first, int64_t end) const {
    const int64_t outputs = p_.outputs();
    for (int64_t slot = p_.active_targets + first, run; slot < p_.active_targets + end; slot += run) {
      const int64_t row = p_.target.row(slot);
      run = 1;
      if (row < 0) continue;
      while (slot + run < p_.active_targets + end && p_.target.row(slot + run) == row + run) ++run;
      std::memset(out_ + row * outputs, 0, run * outputs * sizeof(Stored));
    }
  }

  __attribute__((noinline)) void add_products(const T* weights, const Worker& worker) const {
    const Stored* const* sources = worker.now.sources.data();
    T* const* targets = worker.now.targets.data();
    T* widened = worker.widened.data();
    const PaddedRow<Stored> layout = row_;
    const int64_t pairs = worker.now.size, widened_stride = widened_stride_;
    const int64_t inputs = p_.inputs(), depth = p_.group_inputs;
    // Each panel fetches a share of the coming rows, since a burst of prefetches would stall the arithmetic.
    const int64_t share =
        round_up(ceil_div(inputs, layout.groups * ceil_div(layout.group_stride, kPanel)), 64 / sizeof(Stored));
    for (int64_t pair = 0, rows; pair < pairs; pair += rows) {
      // The last two tiles are evened out, since one of a row or two cannot hide its latency.
      const int64_t rest = pairs - pair;
      rows = rest >= 2 * kTileRows ? kTileRows : rest > kTileRows ? rest / 2 : rest;
      const int64_t ahead = pair + kPrefetchPairs, ahead_end = std::min(ahead + rows, pairs);
      int64_t fetched = 0;
      const T* left[kTileRows] = {};
      for (int64_t r = 0; r < rows; ++r) {
        if constexpr (kConverts) {
          left[r] = &widened[r * widened_stride];
          widen(sources[pair + r], &widened[r * widened_stride], inputs);
        } else {
          left[r] = sources[pair + r];
        }
      }
      const T* panel = weights;
      for (int64_t group = 0; group < layout.groups; ++group) {
        for (int64_t column = 0; column < layout.group_stride; column += kPanel) {
          const int64_t width = std::min(kPanel, layout.group_stride - column);
          for (int64_t i = ahead; i < ahead_end; ++i) prefetch(sources[i] + fetched, std::min(share, inputs - fetched));
          fetched = std::min(fetched + share, inputs);
          const int64_t out = group * layout.group_stride + column;
          multiply(rows, width / kLanes<T>, Tile<T>{left, group * depth, 1, panel, width, depth, &targets[pair], out});
          panel += depth * width;
        }
      }
    }
  }

  void add_depthwise(const T* weights, const Worker& worker) const {
    const Stored* const* sources = worker.now.sources.data();
    T* const* targets = worker.now.targets.data();
    const int64_t pairs = worker.now.size, channels = p_.inputs();
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (pair + kPrefetchPairs < pairs) prefetch(sources[pair + kPrefetchPairs], channels);
      const Stored* source = sources[pair];
      T* target = targets[pair];
      for (int64_t i = 0; i < channels; i += kLanes<T>) {
        store(target + i, load(target + i) + load_some(source + i, channels - i) * load(weights + i));
      }
    }
  }

  const Problem& p_;
  const Workers& workers_;
  const Stored* features_;
  const Stored* kernel_;
  Stored* out_;
  const PaddedRow<Stored> row_;
  const int64_t widened_stride_, block_;
  Scratch<T> weights_, bias_;
  std::vector<Worker> scratch_;
};

}  // namespace
}  // namespace sparsejax
