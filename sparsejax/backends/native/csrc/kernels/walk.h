// The walk beneath every kernel that writes target rows. A task owns a block of target slots and combines it in
// cache, tap by tap, reading inputs in place. Each row sees its pairs in one order whatever the blocks and
// threads, so the bits never change.
#pragma once

#include "kernels/distinct_rows.h"
#include "kernels/vector.h"

namespace sparsejax {
namespace {

constexpr int64_t kPrefetchPairs = 24;

// Consecutive pairs of one tap, whose targets lie in one block.
template <class Source, class Sum>
struct Chunk {
  const Source** sources;
  Sum** targets;
  int64_t tap, first, size;  // `first` counts from the start of the slots
};

// An operation is a small value, which the hot loops copy so that its fields stay in registers. It has
//   Source, Sum           the types of the inputs and of a block's rows
//   features, inputs      the input rows and their width
//   stride, spare         the Sums in a block's row, and in a worker's spare buffer, which starts as zeros
//   out, row_bytes        the result
//   start(sums, row)      sets up a target's row
//   add(chunk, spare)     takes in some pairs
//   finish(sums, row)     writes a target's row
//   clear(row, count)     writes some rows that are no active target's
template <class Operation>
class Walk {
  using Source = typename Operation::Source;
  using Sum = typename Operation::Sum;
  static constexpr int64_t kBlockBytes = 192 << 10;
  static constexpr int64_t kStripesEach = 48;  // for each thread

  struct Worker {
    Scratch<Sum> sums, spare;
    Scratch<int64_t> cursors, ends;  // each tap's next pair, and its end
    Scratch<const Source*> sources;  // room for two chunks
    Scratch<Sum*> targets;
  };

 public:
  Walk(const Problem& problem, const Operation& operation, const Workers& workers)
      : p_(problem), operation_(operation), workers_(workers), block_(block_size()) {}

  void run() {
    // In a mangled plan, some rows may have no slot to write them, and others several that would race.
    if (operation_.row_bytes && !has_each_row_once(p_.target)) {
      operation_.clear(0, p_.target.capacity);
      distinct_rows_ = distinct_rows(p_.target);
      p_.target.rows = distinct_rows_.data();
    }
    // A task is a stripe of blocks, so that it searches each tap's pairs once. The padding is one more task.
    const int64_t blocks = ceil_div(p_.active_targets, block_), padded = p_.active_targets < p_.target.capacity;
    const int64_t stripes = std::min(ceil_div(blocks, 2), kStripesEach * workers_.size());
    for (int64_t i = 0; i < std::min(workers_.size(), stripes + padded); ++i) {
      scratch_.push_back({Scratch<Sum>(block_ * operation_.stride), Scratch<Sum>(operation_.spare),
                          Scratch<int64_t>(p_.taps), Scratch<int64_t>(p_.taps), Scratch<const Source*>(2 * block_),
                          Scratch<Sum*>(2 * block_)});
      std::memset(scratch_.back().spare.data(), 0, operation_.spare * sizeof(Sum));
    }
    workers_.run(stripes + padded, [&](int64_t task, int64_t worker) {
      if (task < padded) return clear_padding();
      run_stripe(blocks * (task - padded) / stripes, blocks * (task - padded + 1) / stripes, scratch_[worker]);
    });
  }

 private:
  int64_t block_size() const {
    // Each block reads all the weights, which in a wide layer cost more than its own rows' leaving the cache.
    const int64_t least = std::clamp<int64_t>(operation_.inputs, 128, 512);
    int64_t cached = std::clamp<int64_t>(kBlockBytes / (operation_.stride * sizeof(Sum)), least, 2048);
    int64_t balanced = std::max<int64_t>(ceil_div(p_.active_targets, 8 * workers_.size()), 128);
    return std::min({cached, balanced, p_.target.capacity});
  }

  __attribute__((noinline)) void run_stripe(int64_t first_block, int64_t end_block, const Worker& worker) const {
    for (int64_t tap = 0; tap < p_.taps; ++tap) {
      worker.cursors[tap] = p_.first_pair(tap, first_block * block_);
      worker.ends[tap] = p_.pairs_of(tap).second;
    }
    Chunk<Source, Sum> now{&worker.sources[0], &worker.targets[0], 0, 0, 0};
    Chunk<Source, Sum> next{&worker.sources[block_], &worker.targets[block_], 0, 0, 0};
    for (int64_t block = first_block; block < end_block; ++block) {
      const int64_t first = block * block_, size = std::min(block_, p_.active_targets - first);
      int64_t tap = find_chunk(0, first, size, worker, next);
      start_rows(first, size, worker.sums.data());
      while (next.size) {
        // Looking one chunk ahead gives its first rows time to arrive.
        std::swap(now, next);
        tap = find_chunk(tap, first, size, worker, next);
        operation_.add(now, worker.spare.data());
      }
      finish_rows(first, size, worker.sums.data());
    }
  }

  // Fills `chunk` with the block's next pairs, from `tap` on, and returns the tap to go on from.
  __attribute__((noinline)) int64_t find_chunk(int64_t tap, int64_t first, int64_t size, const Worker& worker,
                                               Chunk<Source, Sum>& chunk) const {
    const Side source = p_.source;
    const int32_t* target_slots = p_.target.slots;
    const int64_t inputs = operation_.inputs, stride = operation_.stride;
    const Source *features = operation_.features, **sources = chunk.sources;
    Sum *sums = worker.sums.data(), **targets = chunk.targets;
    int64_t found = 0;
    while (!found && tap < p_.taps) {
      const int64_t begin = worker.cursors[tap], end = worker.ends[tap];
      bool unsound = false;
      for (const int64_t most = std::min(end - begin, block_); found < most; ++found) {
        const int64_t target = target_slots[begin + found] - first;
        if (target >= size) break;
        const int64_t row = source.row(source.slots[begin + found]);
        if ((unsound = row < 0 || target < 0)) break;
        sources[found] = features + row * inputs;
        targets[found] = sums + target * stride;
      }
      const int64_t pair = worker.cursors[tap] = begin + found + unsound;
      chunk.tap = tap;
      chunk.first = begin;
      tap += pair == end || target_slots[pair] - first >= size;
    }
    chunk.size = found;
    for (int64_t i = 0; i < std::min(found, kPrefetchPairs); ++i) prefetch(sources[i], inputs);
    if (tap == p_.taps) return tap;
    // Too many lists are read at once for the hardware to follow them.
    const int64_t upcoming = worker.cursors[tap], ahead = std::min<int64_t>(worker.ends[tap] - upcoming, 64);
    prefetch(source.slots + upcoming, ahead);
    prefetch(target_slots + upcoming, ahead);
    return tap;
  }

  __attribute__((noinline)) void start_rows(int64_t first, int64_t size, Sum* sums) const {
    const Side target = p_.target;
    const Operation operation = operation_;
    for (int64_t i = 0; i < size; ++i) operation.start(sums + i * operation.stride, target.row(first + i));
  }

  __attribute__((noinline)) void finish_rows(int64_t first, int64_t size, Sum* sums) const {
    const Side target = p_.target;
    const Operation operation = operation_;
    for (int64_t i = 0; i < size; ++i) {
      if (const int64_t row = target.row(first + i + kPrefetchPairs); row >= 0) {
        prefetch(static_cast<char*>(operation.out) + row * operation.row_bytes, operation.row_bytes);
      }
      if (const int64_t row = target.row(first + i); row >= 0) operation.finish(sums + i * operation.stride, row);
    }
  }

  // Padding rows are mostly consecutive, and one long run is much quicker to clear than many short ones.
  void clear_padding() const {
    for (int64_t slot = p_.active_targets, run; slot < p_.target.capacity; slot += run) {
      const int64_t row = p_.target.row(slot);
      run = 1;
      if (row < 0) continue;
      while (slot + run < p_.target.capacity && p_.target.row(slot + run) == row + run) ++run;
      operation_.clear(row, run);
    }
  }

  Problem p_;
  const Operation operation_;
  const Workers& workers_;
  const int64_t block_;
  std::vector<Worker> scratch_;
  std::vector<int32_t> distinct_rows_;
};

// The fields that `Walk` reads of an operation.
template <class Input, class Total>
struct Rowwise {
  using Source = Input;
  using Sum = Total;
  const Source* features;
  int64_t inputs, stride, spare;
  void* out;
  int64_t row_bytes;  // 0 if the result is not made of target rows

  void clear(int64_t row, int64_t count) const {
    if (row_bytes) clear_memory(static_cast<char*>(out) + row * row_bytes, count * row_bytes);
  }
};

}  // namespace
}  // namespace sparsejax
