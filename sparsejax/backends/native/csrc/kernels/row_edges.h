// A linear layer is a convolution of one tap, whose pairs join each active row to itself.
#pragma once

#include <numeric>

#include "kernels/interface.h"
#include "runtime/scratch.h"

namespace sparsejax {

class RowEdges {
 public:
  RowEdges(const uint8_t* mask, int32_t capacity) : slots_(capacity), rows_(capacity), capacity_(capacity) {
    int32_t active = 0;
    for (int32_t row = 0; row < capacity; ++row) active += mask[row] != 0;
    starts_[1] = active;
    std::iota(slots_.data(), slots_.data() + capacity, 0);
    // Rows are mostly in order up to the first padding, and often to the end.
    const int32_t in_order = static_cast<int32_t>(std::find(mask, mask + active, 0) - mask);
    std::iota(rows_.data(), rows_.data() + capacity, 0);
    for (int32_t row = in_order, next = in_order, next_padding = active; next < active; ++row) {
      rows_[mask[row] ? next++ : next_padding++] = row;
    }
  }

  Problem problem(int64_t inputs, int64_t outputs, Dtype dtype) const {
    const Side side{slots_.data(), rows_.data(), capacity_};
    return {side, side, starts_, 1, capacity_, starts_[1], 1, inputs, outputs, dtype};
  }

  // Zeroes the padding of an array that no kernel clears.
  void clear_padding(void* array, int64_t row_bytes) const {
    for (int64_t slot = starts_[1], run; slot < capacity_; slot += run) {
      for (run = 1; slot + run < capacity_ && rows_[slot + run] == rows_[slot] + run;) ++run;
      clear_memory(static_cast<char*>(array) + rows_[slot] * row_bytes, run * row_bytes);
    }
  }

 private:
  const Scratch<int32_t> slots_, rows_;
  const int64_t capacity_;
  int32_t starts_[2] = {};
};

}  // namespace sparsejax
