// The kernel's gradient. The target slots are cut into splits that each sum their own copy of the result, and
// the copies are added in order. The cuts depend on the problem alone, so the bits do not depend on the
// threads.
#pragma once

#include "kernels/outer_products.h"

namespace sparsejax {
namespace {

template <class Stored, class Factor = Accumulator<Stored>>
class KernelGrad {
  using T = Accumulator<Stored>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;
  static constexpr int64_t kBlockBytes = 384 << 10, kChunkBytes = 16 << 10;
  static constexpr int64_t kSteps = 64, kChunk = kSteps * kStep<Factor>;
  static constexpr int64_t kMostSplits = 32;
  static constexpr int64_t kSliceGrain = 48;       // input channels, which make whole tiles and vectors
  static constexpr int64_t kLongestInPlace = 512;  // bytes; longer rows would compete for a few cache sets

  // Pairs of one tap that are multiplied together.
  struct Pairs {
    const Stored *sources[kChunk], *targets[kChunk];
    T scales[kChunk];
    int64_t tap, size;
  };

  // A task's part of a split: every `tap_step`th tap, and a slice of the input channels.
  struct Part {
    int64_t split, first_tap, tap_step, first_input, inputs;
  };

  // Where a task has got to. It takes a block of target slots at a time, whose rows stay in cache for all the taps.
  struct Place {
    int64_t block_end, split_end, tap;
  };

  struct Worker {
    Scratch<T> features, cotangent;
    Scratch<int64_t> cursors;  // each tap's next pair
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
        block_(
            std::clamp<int64_t>(kBlockBytes / ((problem.inputs() + problem.outputs()) * sizeof(Stored)), 1024, 2048)),
        chunk_(chunk_size()),
        splits_(split_count()),
        sums_(splits_ * problem.taps * tap_size_) {}

  void run_splits() {
    // Sharing a split's taps among tasks, and then its channels, keeps the threads busy and changes no sum.
    const int64_t wanted = workers_.size() == 1 ? 1 : ceil_div(4 * workers_.size(), splits_);
    const int64_t shares = std::min(p_.taps, wanted), slices_wanted = p_.groups > 1 ? 1 : ceil_div(wanted, shares);
    const int64_t slice = round_up(ceil_div(p_.group_inputs, slices_wanted), kSliceGrain);
    const int64_t slices = ceil_div(p_.group_inputs, slice), tasks = splits_ * shares * slices;
    for (int64_t i = 0; i < std::min(workers_.size(), tasks); ++i) {
      scratch_.push_back(
          {Scratch<T>(kSteps * feature_stride_), Scratch<T>(kSteps * cotangent_stride_), Scratch<int64_t>(p_.taps)});
    }
    workers_.run(tasks, [&](int64_t task, int64_t worker) {
      const int64_t first = task % slices * slice, inputs = std::min(slice, p_.group_inputs - first);
      run_part({task / slices / shares, task / slices % shares, shares, first, inputs}, scratch_[worker]);
    });
    workers_.run(p_.taps * slices, [&](int64_t task, int64_t) {
      const int64_t first = task % slices * slice;
      finish(task / slices, first, std::min(first + slice, p_.group_inputs));
    });
  }

  // An odd number of cache lines, so that the rows of a chunk do not compete for a few cache sets.
  static int64_t spread(int64_t size) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return (ceil_div(size, kLine) | 1) * kLine;
  }

  // The rows of two chunks fit in the first cache, unless that would leave too few steps for each tile's ends.
  int64_t chunk_size() const {
    const int64_t steps = kChunkBytes / ((p_.inputs() + p_.outputs()) * sizeof(T));
    return (steps < kSteps / 3 ? kSteps : std::min(steps, kSteps)) * kStep<Factor>;
  }

  // The copies together stay under an eighth of the features' size.
  int64_t split_count() const {
    const int64_t bytes = p_.active_targets * (p_.inputs() + p_.outputs()) * sizeof(Stored);
    const int64_t affordable = bytes / (8 * p_.taps * tap_size_ * sizeof(T));
    return std::clamp<int64_t>(std::min(affordable, p_.active_targets / block_), 1, kMostSplits);
  }

  T* tap_sums(int64_t split, int64_t tap) const { return &sums_[(split * p_.taps + tap) * tap_size_]; }

  // The input channels that a part reads, from its first on. Groups are never sliced.
  int64_t channels_of(const Part& part) const { return p_.groups * part.inputs; }

  __attribute__((noinline)) void run_part(const Part& part, const Worker& worker) const {
    const int64_t first = p_.active_targets * part.split / splits_,
                  end = p_.active_targets * (part.split + 1) / splits_;
    for (int64_t tap = part.first_tap; tap < p_.taps; tap += part.tap_step) {
      std::fill_n(tap_sums(part.split, tap) + part.first_input * row_.stride, part.inputs * row_.stride, T{});
      worker.cursors[tap] = p_.first_pair(tap, first);
    }
    Place place{std::min(first + block_, end), end, part.first_tap};
    Pairs chunks[2], *now = &chunks[0], *next = &chunks[1];
    for (Pairs& each : chunks) {  // a tile fetches as many rows as it has steps, whether or not they are wanted
      std::fill_n(each.sources, kChunk, features_);
      std::fill_n(each.targets, kChunk, cotangent_);
    }
    for (find_pairs(part, place, worker, *next); next->size;) {
      std::swap(now, next);
      find_pairs(part, place, worker, *next);
      add_pairs(part, *now, *next, worker);
    }
  }

  // Gives none only at the split's end. It copies what it reads of the fields, which each store would otherwise reload.
  __attribute__((noinline)) void find_pairs(const Part& part, Place& place, const Worker& worker, Pairs& pairs) const {
    const Side from = p_.source, to = p_.target;
    const int64_t inputs = p_.inputs(), outputs = p_.outputs(), chunk = chunk_;
    const Stored *features = features_ + part.first_input, *cotangent = cotangent_;
    const T* weights = static_cast<const T*>(p_.weights);
    int64_t size = 0;
    while (!size) {
      if (place.tap >= p_.taps) {
        if (place.block_end == place.split_end) break;
        place = {std::min(place.block_end + block_, place.split_end), place.split_end, part.first_tap};
      }
      const int64_t end = p_.pairs_of(place.tap).second, block_end = place.block_end;
      int64_t pair = worker.cursors[place.tap];
      for (; pair < end && size < chunk && to.slots[pair] < block_end; ++pair) {
        const int64_t source = from.row(from.slots[pair]), target = to.row(to.slots[pair]);
        if (source < 0 || target < 0) continue;
        if (weights) pairs.scales[size] = weights[pair];
        pairs.sources[size] = features + source * inputs;
        pairs.targets[size++] = cotangent + target * outputs;
      }
      // Too many lists are read at once for the hardware to follow them.
      prefetch(from.slots + pair, std::min<int64_t>(end - pair, 64));
      prefetch(to.slots + pair, std::min<int64_t>(end - pair, 64));
      worker.cursors[pairs.tap = place.tap] = pair;
      if (size < chunk) place.tap += part.tap_step;
    }
    pairs.size = size;
  }

  __attribute__((noinline)) void add_pairs(const Part& part, const Pairs& pairs, const Pairs& next,
                                           const Worker& worker) const {
    const T *staged_left[kSteps], *staged_right[kSteps];
    const T* const* left = staged_features(pairs, channels_of(part), worker.features.data(), staged_left);
    const T* const* right = staged_cotangent(pairs, worker.cotangent.data(), staged_right);
    T* sums = tap_sums(part.split, pairs.tap) + part.first_input * row_.stride;

    if (p_.depthwise()) return add_depthwise(left, right, pairs.size, sums, next);

    const int64_t steps = ceil_div(pairs.size, kStep<Factor>), stepped = std::min(steps * kStep<Factor>, next.size);
    ComingRows<Stored> coming{next.sources, next.targets, channels_of(part), p_.outputs()};
    const int64_t tiles = part.inputs * row_.stride / (kTileRows * kPanel);
    coming.pause =
        std::max<int64_t>(tiles / ceil_div(std::max(coming.inputs, coming.outputs) * sizeof(Stored), 64) - 1, 0);
    coming.fetch_rest(stepped, next.size);
    for (int64_t group = 0; group < row_.groups; ++group) {
      for (int64_t start = 0; start < row_.group_stride; start += kPanel) {
        const int64_t column = group * row_.group_stride + start;
        OuterProducts<Stored, Factor> products{left,   right,         steps,      group * part.inputs,
                                               column, sums + column, row_.stride};
        products.add(part.inputs, (row_.group_stride - start) / kLanes<T>, coming);
      }
    }
    coming.fetch_rest(0, stepped);
  }

  // These two give the rows as the tiles read them: in place if they can be, and otherwise converted into `spare`.
  SPARSEJAX_INLINE const T* const* staged_features(const Pairs& pairs, int64_t inputs, T* spare, const T** rows) const {
    if constexpr (std::is_same_v<Stored, Factor>) {
      if (!p_.weights && !p_.depthwise() && p_.inputs() * sizeof(T) <= kLongestInPlace) return pairs.sources;
    }
    stage(pairs.sources, pairs.size, 0, inputs, spare, feature_stride_);
    for (int64_t k = 0; k * kStep<Factor> < pairs.size; ++k) rows[k] = spare + k * feature_stride_;
    for (int64_t k = 0; p_.weights && k < pairs.size; ++k, spare += feature_stride_) {
      for (int64_t i = 0; i < inputs; i += kLanes<T>) store(spare + i, load(spare + i) * pairs.scales[k]);
    }
    return rows;
  }

  SPARSEJAX_INLINE const T* const* staged_cotangent(const Pairs& pairs, T* spare, const T** rows) const {
    if constexpr (std::is_same_v<Stored, Factor>) {
      if (row_.stride == p_.outputs() && row_.stride * sizeof(T) <= kLongestInPlace) return pairs.targets;
    }
    for (int64_t g = 0; g < row_.groups; ++g) {
      stage(pairs.targets, pairs.size, g * row_.group_size, row_.group_size, spare + g * row_.group_stride,
            cotangent_stride_);
    }
    for (int64_t k = 0; k * kStep<Factor> < pairs.size; ++k) rows[k] = spare + k * cotangent_stride_;
    return rows;
  }

  // `size` numbers of each row, from `first` on. A word holds those of two rows, or of the last and zeros.
  __attribute__((noinline)) static void stage(const Stored* const* rows, int64_t count, int64_t first, int64_t size,
                                              T* to, int64_t stride) {
    int64_t k = 0;
    if constexpr (kStep<Factor> == 2) {
      for (; k + 1 < count; k += 2, to += stride) join(rows[k] + first, rows[k + 1] + first, to, size);
      if (k < count) join(rows[k] + first, nullptr, to, size);
    } else {
      for (; k < count; ++k, to += stride) widen(rows[k] + first, to, size);
    }
  }

  void add_depthwise(const T* const* left, const T* const* right, int64_t size, T* sums, const Pairs& next) const {
    ComingRows<Stored>{next.sources, next.targets, p_.inputs(), p_.outputs()}.fetch_rest(0, next.size);
    for (int64_t column = 0; column < row_.stride; column += kLanes<T>) {
      Vector<T> sum = {};
      for (int64_t k = 0; k < size; ++k) sum += load(left[k] + column) * load(right[k] + column);
      store(sums + column, load(sums + column) + sum);
    }
  }

  __attribute__((noinline)) void finish(int64_t tap, int64_t first_input, int64_t end_input) const {
    T* total = tap_sums(0, tap);
    for (int64_t split = 1; split < splits_; ++split) {
      const T* part = tap_sums(split, tap);
      for (int64_t i = first_input * row_.stride; i < end_input * row_.stride; i += kLanes<T>) {
        store(total + i, load(total + i) + load(part + i));
      }
    }
    for (int64_t input = first_input; input < end_input; ++input) {
      row_.write(total + input * row_.stride, out_ + (tap * p_.group_inputs + input) * p_.outputs());
    }
  }

  const Problem& p_;
  const Workers& workers_;
  const Stored* features_;
  const Stored* cotangent_;
  Stored* out_;
  const PaddedRow<Stored> row_;
  const int64_t feature_stride_, cotangent_stride_, tap_size_, block_, chunk_, splits_;
  Scratch<T> sums_;
  std::vector<Worker> scratch_;
};

}  // namespace
}  // namespace sparsejax
