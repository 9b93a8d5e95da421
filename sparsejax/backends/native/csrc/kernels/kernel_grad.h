// The kernel's gradient. The target slots are cut into splits that each sum their own copy of the result, and
// the copies are added in order. The cuts depend on the problem alone, so the bits do not depend on the
// threads.
#pragma once

#include "kernels/tile.h"
#include "kernels/walk.h"

namespace sparsejax {
namespace {

template <class Stored>
class KernelGrad {
  using T = Accumulator<Stored>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;
  static constexpr int64_t kBlockBytes = 256 << 10;
  static constexpr int64_t kChunk = 64;  // pairs that are gathered and multiplied together
  static constexpr int64_t kMostSplits = 32;

  struct Worker {
    Scratch<T> features, cotangent;
    Scratch<const Stored*> sources, targets;
    Scratch<T> scales;
  };

 public:
  static void run(const Problem& problem, const void* features, const void* cotangent, bool faulty, void* out,
                  const Workers& workers) {
    if (faulty)
      return fill_with_nan(static_cast<Stored*>(out), problem.taps * problem.group_inputs * problem.outputs());
    KernelGrad(problem, features, cotangent, out, workers).run_splits();
  }

 private:
  KernelGrad(const Problem& problem, const void* features, const void* cotangent, void* out, const Workers& workers)
      : p_(problem),
        workers_(workers),
        features_(static_cast<const Stored*>(features)),
        cotangent_(static_cast<const Stored*>(cotangent)),
        out_(static_cast<Stored*>(out)),
        row_(problem, problem.outputs()),
        feature_stride_(spread(problem.inputs())),
        cotangent_stride_(spread(row_.stride)),
        tap_size_(problem.group_inputs * row_.stride),
        block_(std::clamp<int64_t>(kBlockBytes / ((problem.inputs() + problem.outputs()) * sizeof(T)), 512, 2048)),
        splits_(split_count()),
        sums_(splits_ * problem.taps * tap_size_) {}

  void run_splits() {
    // Sharing a split's taps among tasks keeps the threads busy, and changes no sum.
    const int64_t shares = workers_.size() == 1 ? 1 : std::min(p_.taps, ceil_div(4 * workers_.size(), splits_));
    for (int64_t i = 0; i < std::min(workers_.size(), splits_ * shares); ++i) {
      scratch_.push_back({Scratch<T>(kChunk * feature_stride_), Scratch<T>(kChunk * cotangent_stride_),
                          Scratch<const Stored*>(block_), Scratch<const Stored*>(block_), Scratch<T>(block_)});
    }
    workers_.run(splits_ * shares, [this, shares](int64_t task, int64_t worker) {
      run_split(task / shares, task % shares, shares, scratch_[worker]);
    });
    workers_.run(p_.taps, [this](int64_t tap, int64_t) { finish_tap(tap); });
  }

  // An odd number of cache lines, so that the rows of a chunk do not compete for a few cache sets.
  static int64_t spread(int64_t size) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return (ceil_div(size, kLine) | 1) * kLine;
  }

  // The copies together stay under an eighth of the features' size.
  int64_t split_count() const {
    int64_t affordable = p_.active_targets * (p_.inputs() + p_.outputs()) / (8 * p_.taps * tap_size_);
    return std::clamp<int64_t>(std::min(affordable, p_.active_targets / block_), 1, kMostSplits);
  }

  T* tap_sums(int64_t split, int64_t tap) const { return &sums_[(split * p_.taps + tap) * tap_size_]; }

  __attribute__((noinline)) void run_split(int64_t split, int64_t share, int64_t shares, const Worker& worker) const {
    for (int64_t tap = share; tap < p_.taps; tap += shares) std::memset(tap_sums(split, tap), 0, tap_size_ * sizeof(T));
    const int64_t end = p_.active_targets * (split + 1) / splits_;
    for (int64_t first = p_.active_targets * split / splits_; first < end; first += block_) {
      for (int64_t tap = share; tap < p_.taps; tap += shares) {
        // In a neighbour list, a block may have more pairs than rows.
        const int64_t last = p_.first_pair(tap, std::min(first + block_, end));
        for (int64_t pair = p_.first_pair(tap, first); pair < last; pair += block_) {
          add_pairs(find_pairs(pair, std::min(pair + block_, last), worker), tap_sums(split, tap), worker);
        }
      }
    }
  }

  void add_pairs(int64_t pairs, T* sums, const Worker& worker) const {
    const int64_t chunks = ceil_div(pairs, kChunk);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t begin = pairs * chunk / chunks, size = pairs * (chunk + 1) / chunks - begin;
      gather(begin, size, pairs, worker);
      p_.depthwise() ? add_depthwise(size, sums, worker) : add_products(size, sums, worker);
    }
  }

  // These two loops copy what they read of the fields, which each of their stores would otherwise reload.
  __attribute__((noinline)) int64_t find_pairs(int64_t begin, int64_t end, const Worker& worker) const {
    const Side from = p_.source, to = p_.target;
    const int64_t inputs = p_.inputs(), outputs = p_.outputs();
    const Stored *features = features_, *cotangent = cotangent_;
    const Stored **sources = worker.sources.data(), **targets = worker.targets.data();
    const T* weights = static_cast<const T*>(p_.weights);
    int64_t pairs = 0;
    for (int64_t pair = begin; pair < end; ++pair) {
      const int64_t source = from.row(from.slots[pair]), target = to.row(to.slots[pair]);
      if (source < 0 || target < 0) continue;
      if (weights) worker.scales[pairs] = weights[pair];
      sources[pairs] = features + source * inputs;
      targets[pairs++] = cotangent + target * outputs;
    }
    return pairs;
  }

  __attribute__((noinline)) void gather(int64_t begin, int64_t size, int64_t pairs, const Worker& worker) const {
    const int64_t inputs = p_.inputs(), outputs = p_.outputs();
    const int64_t feature_stride = feature_stride_, cotangent_stride = cotangent_stride_;
    const PaddedRow<Stored> row = row_;
    const Stored *const *sources = worker.sources.data(), *const *targets = worker.targets.data();
    const T* scales = p_.weights ? worker.scales.data() : nullptr;
    T *features = worker.features.data(), *cotangent = worker.cotangent.data();
    for (int64_t pair = begin; pair < begin + size; ++pair, features += feature_stride, cotangent += cotangent_stride) {
      if (const int64_t ahead = pair + kPrefetchPairs; ahead < pairs) {
        prefetch(sources[ahead], inputs);
        prefetch(targets[ahead], outputs);
      }
      widen(sources[pair], features, inputs);
      for (int64_t j = 0; scales && j < inputs; j += kLanes<T>) store(features + j, load(features + j) * scales[pair]);
      row.read(targets[pair], cotangent);
    }
  }

  __attribute__((noinline)) void add_products(int64_t size, T* sums, const Worker& worker) const {
    const T* left[kTileRows];
    for (int r = 0; r < kTileRows; ++r) left[r] = worker.features.data() + r;
    for (int64_t group = 0; group < row_.groups; ++group) {
      for (int64_t start = 0; start < row_.group_stride; start += kPanel) {
        const int64_t column = group * row_.group_stride + start;
        for (int64_t input = 0, rows; input < p_.group_inputs; input += rows) {
          rows = next_tile_rows(p_.group_inputs - input);
          T* out[kTileRows] = {};
          for (int64_t r = 0; r < rows; ++r) out[r] = sums + (input + r) * row_.stride;
          multiply(rows, (row_.group_stride - start) / kLanes<T>,
                   Tile<T>{left, group * p_.group_inputs + input, feature_stride_, &worker.cotangent[column],
                           cotangent_stride_, size, out, column});
        }
      }
    }
  }

  void add_depthwise(int64_t size, T* sums, const Worker& worker) const {
    for (int64_t column = 0; column < row_.stride; column += kLanes<T>) {
      Vector<T> sum = {};
      for (int64_t i = 0; i < size; ++i) {
        sum += load(&worker.features[i * feature_stride_ + column]) *
               load(&worker.cotangent[i * cotangent_stride_ + column]);
      }
      store(sums + column, load(sums + column) + sum);
    }
  }

  __attribute__((noinline)) void finish_tap(int64_t tap) const {
    T* total = tap_sums(0, tap);
    for (int64_t split = 1; split < splits_; ++split) {
      const T* part = tap_sums(split, tap);
      for (int64_t i = 0; i < tap_size_; i += kLanes<T>) store(total + i, load(total + i) + load(part + i));
    }
    for (int64_t input = 0; input < p_.group_inputs; ++input) {
      row_.write(total + input * row_.stride, out_ + (tap * p_.group_inputs + input) * p_.outputs());
    }
  }

  const Problem& p_;
  const Workers& workers_;
  const Stored* features_;
  const Stored* cotangent_;
  Stored* out_;
  const PaddedRow<Stored> row_;
  const int64_t feature_stride_, cotangent_stride_, tap_size_, block_, splits_;
  Scratch<T> sums_;
  std::vector<Worker> scratch_;
};

}  // namespace
}  // namespace sparsejax
