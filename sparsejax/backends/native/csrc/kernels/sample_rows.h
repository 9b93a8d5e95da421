// Two ways through the rows of a `RowProblem`: to sum them by sample, and to write them.
#pragma once

#include "kernels/vector.h"

namespace sparsejax {
namespace {

// Cuts each sample's active rows into stretches, in order of sample. The cuts do not depend on the threads or on any
// padding at the end, and so neither does a sum that adds the stretches in order.
class Stretches {
  static constexpr int64_t kRows = 2048;

 public:
  explicit Stretches(const RowProblem& p) : mask_(p.mask) {
    std::vector<int64_t> ends(p.samples);
    p.batch ? sort_by_sample(p, ends) : void(ends[0] = p.capacity);
    for (int64_t sample = 0, first = 0; sample < p.samples; first = ends[sample++]) {
      for (; first < ends[sample]; first += kRows) {
        stretches_.push_back({sample, first, std::min(first + kRows, ends[sample])});
      }
    }
  }

  int64_t size() const { return stretches_.size(); }
  int64_t sample(int64_t stretch) const { return stretches_[stretch].sample; }

  // Calls `visit(rows, size)` with up to `kBatch` of a stretch's rows at a time.
  template <int64_t kBatch, class Visit>
  void for_each_batch(int64_t stretch, Visit visit) const {
    int64_t rows[kBatch];
    for (int64_t place = stretches_[stretch].first, end = stretches_[stretch].end; place < end;) {
      int64_t size = 0;
      for (; place < end && size < kBatch; ++place) {
        rows[size] = sorted_.empty() ? place : sorted_[place];
        size += mask_[rows[size]] != 0;
      }
      if (size) visit(rows, size);
    }
  }

 private:
  void sort_by_sample(const RowProblem& p, std::vector<int64_t>& ends) {
    for (int64_t row = 0; row < p.capacity; ++row) ends[p.sample(row)] += p.mask[row] != 0;
    int64_t active = 0;
    for (int64_t& end : ends) active += std::exchange(end, active);  // for now, where each sample begins
    sorted_.resize(active);
    for (int64_t row = 0; row < p.capacity; ++row) {
      if (p.mask[row]) sorted_[ends[p.sample(row)]++] = static_cast<int32_t>(row);
    }
  }

  struct Stretch {
    int64_t sample, first, end;
  };

  const uint8_t* mask_;
  std::vector<int32_t> sorted_;  // empty if the rows are taken as they come
  std::vector<Stretch> stretches_;
};

// Calls `visit(first, end, active)` for runs of rows that are all active or all padding, and together are every row.
template <class Visit>
void for_each_run(const RowProblem& p, const Workers& workers, Visit visit) {
  constexpr int64_t kTaskNumbers = 1 << 17;
  // The padding at the end is one run, since clearing it whole may need no writing at all.
  int64_t used = p.capacity;
  for (uint64_t word = 0; used >= 8 && (std::memcpy(&word, p.mask + used - 8, 8), !word);) used -= 8;
  const int64_t rows = ceil_div(kTaskNumbers, p.channels), tasks = ceil_div(used, rows);
  workers.run(tasks + (used < p.capacity), [&](int64_t task, int64_t) {
    if (task == tasks) return visit(used, p.capacity, false);
    for (int64_t first = task * rows, last = std::min(first + rows, used), end; first < last; first = end) {
      const bool active = p.mask[first];
      for (end = first + 1; end < last && (p.mask[end] != 0) == active;) ++end;
      visit(first, end, active);
    }
  });
}

// Rows that take no arithmetic: NaN in the active ones, as after a fault, and zeros in the others.
template <class Stored>
void fill_run(const RowProblem& p, void* result, int64_t first, int64_t end, bool active) {
  Stored* to = static_cast<Stored*>(result) + first * p.channels;
  const int64_t size = (end - first) * p.channels;
  active ? fill_with_nan(to, size) : clear_memory(to, size * sizeof(Stored));
}

template <class Stored>
void write_idle_rows(const RowProblem& p, void* result, const Workers& workers) {
  for_each_run(p, workers, [&](int64_t first, int64_t end, bool active) {
    if (!active || p.faulty) fill_run<Stored>(p, result, first, end, active);
  });
}

// Runs `write(row)` for the active rows of `results`, and finishes their other rows. A result may be null.
template <class Stored, class Write>
void write_rows(const RowProblem& p, std::initializer_list<void*> results, const Workers& workers, Write write) {
  for_each_run(p, workers, [&](int64_t first, int64_t end, bool active) {
    if (active && !p.faulty) {
      const Write own_copy = write;  // so that its fields stay in registers
      for (int64_t row = first; row < end; ++row) own_copy(row);
      return;
    }
    for (void* result : results) {
      if (result) fill_run<Stored>(p, result, first, end, active);
    }
  });
}

// The same with `write(at, own, lanes)` for each vector. `at` counts numbers in the rows, and `own` in the samples.
template <class Stored, class Write>
void write_vectors(const RowProblem& p, std::initializer_list<void*> results, const Workers& workers, Write write) {
  write_rows<Stored>(p, results, workers, [p, write](int64_t row) SPARSEJAX_INLINE_LAMBDA {
    const int64_t at = row * p.channels, own = p.sample(row) * p.channels;
    for_each_vector<Stored>(p.channels,
                            [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA { write(at + i, own + i, lanes); });
  });
}

}  // namespace
}  // namespace sparsejax
