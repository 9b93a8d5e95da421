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
  static constexpr int64_t kPrefetchPairs = 2 * kTileRows;

  struct Worker {
    Scratch<T> sums, widened;
    Scratch<const Stored*> sources;
    Scratch<T*> targets;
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
    const int64_t blocks = ceil_div(p_.target.capacity, block_);
    for (int64_t i = 0; i < std::min(workers_.size(), blocks); ++i) {
      scratch_.push_back({Scratch<T>(block_ * row_.stride), Scratch<T>(kTileRows * widened_stride_),
                          Scratch<const Stored*>(block_), Scratch<T*>(block_)});
    }
    for (int64_t tap = 0; tap < p_.taps; ++tap) pack_weights(tap);
    workers_.run(blocks, [this](int64_t block, int64_t worker) { run_block(block, scratch_[worker]); });
  }

 private:
  int64_t block_size() const {
    int64_t cached = std::clamp<int64_t>(kBlockBytes / (row_.stride * sizeof(T)), 128, 2048);
    int64_t balanced = std::max<int64_t>(ceil_div(p_.active_targets, 4 * workers_.size()), 128);
    return std::min({cached, balanced, p_.target.capacity});
  }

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

  __attribute__((noinline)) void run_block(int64_t block, const Worker& worker) const {
    const int64_t first = block * block_, end = std::min(first + block_, p_.target.capacity);
    const int64_t active = std::clamp(p_.active_targets, first, end) - first;
    for (int64_t i = 0; i < active; ++i) {
      for (int64_t j = 0; j < row_.stride; j += kLanes<T>) store(&worker.sums[i * row_.stride + j], load(&bias_[j]));
    }
    for (int64_t tap = 0; active > 0 && tap < p_.taps; ++tap) {
      const int64_t pairs = find_pairs(tap, first, active, worker);
      const T* weights = weights_.data() + tap * p_.group_inputs * row_.stride;
      p_.depthwise() ? add_depthwise(pairs, weights, worker) : add_products(pairs, weights, worker);
    }
    for (int64_t slot = first; slot < end; ++slot) {
      const int64_t row = p_.target.row(slot);
      if (row < 0) continue;
      if (slot - first < active) {
        row_.write(&worker.sums[(slot - first) * row_.stride], out_ + row * p_.outputs());
      } else {
        std::memset(out_ + row * p_.outputs(), 0, p_.outputs() * sizeof(Stored));
      }
    }
  }

  int64_t find_pairs(int64_t tap, int64_t first, int64_t size, const Worker& worker) const {
    const int64_t begin = p_.first_pair(tap, first);
    const int64_t end = std::min(p_.first_pair(tap, first + size), begin + size);
    const int64_t inputs = p_.inputs();
    int64_t pairs = 0;
    for (int64_t pair = begin; pair < end; ++pair) {
      const int64_t source = p_.source.row(p_.source.slots[pair]), target = p_.target.slots[pair] - first;
      if (source < 0 || target < 0 || target >= size) continue;
      worker.sources[pairs] = features_ + source * inputs;
      worker.targets[pairs++] = &worker.sums[target * row_.stride];
    }
    return pairs;
  }

  __attribute__((noinline)) void add_products(int64_t pairs, const T* weights, const Worker& worker) const {
    const int64_t inputs = p_.inputs(), depth = p_.group_inputs;
    for (int64_t pair = 0; pair < pairs; pair += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, pairs - pair);
      for (int64_t ahead = pair + kPrefetchPairs; ahead < std::min(pair + kPrefetchPairs + rows, pairs); ++ahead) {
        prefetch(worker.sources[ahead], inputs);
      }
      const T* left[kTileRows] = {};
      for (int64_t r = 0; r < rows; ++r) {
        if constexpr (kConverts) {
          left[r] = &worker.widened[r * widened_stride_];
          widen(worker.sources[pair + r], &worker.widened[r * widened_stride_], inputs);
        } else {
          left[r] = worker.sources[pair + r];
        }
      }
      const T* panel = weights;
      for (int64_t group = 0; group < row_.groups; ++group) {
        for (int64_t column = 0; column < row_.group_stride; column += kPanel) {
          const int64_t width = std::min(kPanel, row_.group_stride - column);
          const int64_t out = group * row_.group_stride + column;
          multiply(rows, width / kLanes<T>,
                   Tile<T>{left, group * depth, 1, panel, width, depth, &worker.targets[pair], out});
          panel += depth * width;
        }
      }
    }
  }

  void add_depthwise(int64_t pairs, const T* weights, const Worker& worker) const {
    const int64_t channels = p_.inputs();
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (pair + kPrefetchPairs < pairs) prefetch(worker.sources[pair + kPrefetchPairs], channels);
      const Stored* source = worker.sources[pair];
      T* target = worker.targets[pair];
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
