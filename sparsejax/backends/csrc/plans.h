// The plan-building kernels. They give the results of backends/_portable_sites.py and _portable_link.py.
#pragma once

#include "keys.h"
#include "workers.h"

namespace sparsejax {

struct SortedGrid {
  Keys keys;
  int32_t* box;  // [2, 1 + axes]
};

struct Window {
  struct Axis {
    int64_t size, stride, padding, dilation;
  } along[kMostAxes];
  int axes;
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
  int32_t* fine;    // [taps, capacity]
  int32_t* coarse;  // [taps, capacity]
  int32_t* counts;  // [taps]
  int64_t capacity;
};

// Both return the number of distinct sites.
int64_t sort_sites(Rows rows, int64_t batch_size, SortedGrid out, int32_t* order, int32_t* numbers, const Workers&);
int64_t reach_sites(SortedGrid grid, const Reach& reach, int64_t batch_size, SortedGrid out, int32_t* far_slot,
                    const Workers&);

void link(SortedGrid fine, SortedGrid coarse, const Window& window, Pairs pairs, const Workers&);

}  // namespace sparsejax
