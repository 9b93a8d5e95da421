// The plan-building kernels. They give the results of backends/reference.
//
// Nothing in an array is trusted. Sizes are, since the handlers check them: every array's is at most INT32_MAX, and so
// are the taps of `link` and `find_neighbors`.
#pragma once

#include "plans/keys.h"
#include "runtime/workers.h"

namespace sparsejax {

struct SortedGrid {
  Keys keys;
  int32_t* box;  // [2, 1 + axes]
};

struct Window {
  static constexpr int64_t kLimit = 1 << 28;  // of each number below, and of `dilation * (size - 1)`

  struct Axis {
    int64_t size, stride, padding, dilation;
  } along[kMostAxes];
  int axes;

  // At most INT32_MAX.
  int64_t taps() const {
    int64_t taps = 1;
    for (int i = 0; i < axes; ++i) taps = saturating_product(taps, along[i].size);
    return taps;
  }
};

struct Rows {
  const int32_t* coords;  // [size, axes]
  const int32_t* batch;
  const bool* mask;
  int64_t size;
  int axes;
};

struct Reach {
  Window window;
  bool transposed;
  const int64_t* out_shape;  // 0 for an unbounded axis
};

struct Pairs {
  int32_t* fine;        // [capacity]; by tap, and -1 after the last
  int32_t* coarse;      // [capacity]
  int32_t* tap_starts;  // [taps + 1]
  int64_t capacity;
};

struct Search {
  Keys keys;                // the points' sorted keys; at least one
  const void* points;       // [keys.size, axes], in that order
  const int32_t* rows;      // [keys.size]
  const void* centres;      // [queries, axes]
  const uint32_t* columns;  // [queries, 2^(axes - 1)]
  const uint32_t* depths;   // [queries, 2]
  const void* rule;         // [3, axes]
  const int64_t* kernel_size;
  int64_t queries;
  int axes;
  bool doubles;  // or floats
};

struct Neighbors {
  int32_t* index;       // [capacity]
  int32_t* taps;        // [capacity]
  int32_t* row_splits;  // [queries + 1]
  int64_t capacity;
};

// Both return the number of distinct sites. `reach_sites` writes the first that fit, and counts exactly to INT32_MAX.
int64_t sort_sites(Rows rows, int64_t batch_size, SortedGrid out, int32_t* order, int32_t* numbers, const Workers&);
int64_t reach_sites(SortedGrid grid, const Reach& reach, int64_t batch_size, SortedGrid out, int32_t* far_slot);

void link(SortedGrid fine, SortedGrid coarse, const Window& window, Pairs out, const Workers&);

void find_neighbors(const Search& search, Neighbors out, const Workers&);

}  // namespace sparsejax
