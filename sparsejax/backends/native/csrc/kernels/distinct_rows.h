// A walk writes the row of each target slot. That is every row once only if the rows are a permutation.
#pragma once

#include "isa/builds.h"

namespace sparsejax {
namespace {

bool has_each_row_once(Side side) {
  // The rows of a grid that was not made from the user's are in order, which is the quickest to check.
  constexpr int64_t kStretch = 256;
  int64_t first = 0;
  for (uint32_t moved = 0; first + kStretch <= side.capacity; first += kStretch) {
    for (uint32_t i = 0; i < kStretch; ++i) moved |= side.rows[first + i] ^ (static_cast<uint32_t>(first) + i);
    if (moved) break;
  }
  // The other slots are as many as the other rows, so if they leave none out then they repeat none.
  const uint32_t rest = static_cast<uint32_t>(side.capacity - first);
  const Scratch<char> seen(int64_t{rest} + 1);
  char* marks = static_cast<char*>(std::memset(seen.data(), 0, rest));
#pragma GCC unroll 4
  for (int64_t slot = first; slot < side.capacity; ++slot) {
    marks[std::min(static_cast<uint32_t>(side.rows[slot] - first), rest)] = 1;
  }
  return !std::memchr(marks, 0, rest);
}

// Each row stays with the first slot that has it. The other slots get -1.
std::vector<int32_t> distinct_rows(Side side) {
  std::vector<int32_t> rows(side.capacity, -1);
  std::vector<char> taken(side.capacity);
  for (int64_t slot = 0; slot < side.capacity; ++slot) {
    const int64_t row = side.row(slot);
    if (row >= 0 && !std::exchange(taken[row], 1)) rows[slot] = static_cast<int32_t>(row);
  }
  return rows;
}

}  // namespace
}  // namespace sparsejax
