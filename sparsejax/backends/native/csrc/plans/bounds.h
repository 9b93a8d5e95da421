// The box around some sites.
#pragma once

#include "plans/keys.h"

namespace sparsejax {

inline int64_t in_range(int64_t coordinate) { return std::clamp(coordinate, -kCoordinateLimit, kCoordinateLimit); }

struct Bounds {
  int64_t least[kMostAxes], greatest[kMostAxes];

  Bounds() {
    std::fill_n(least, kMostAxes, kCoordinateLimit);
    std::fill_n(greatest, kMostAxes, -kCoordinateLimit);
  }

  void include(int axis, int64_t low, int64_t high) {
    least[axis] = std::min(least[axis], low);
    greatest[axis] = std::max(greatest[axis], high);
  }

  Layout write_box(int32_t* box, int axes, int64_t batch_size) const {
    const bool empty = least[0] > greatest[0];
    box[0] = 0;
    box[1 + axes] = static_cast<int32_t>(batch_size - 1);
    for (int axis = 0; axis < axes; ++axis) {
      box[1 + axis] = empty ? 0 : static_cast<int32_t>(in_range(least[axis]));
      box[2 + axes + axis] = empty ? 0 : static_cast<int32_t>(in_range(greatest[axis]));
    }
    return Layout(box, axes);
  }
};

}  // namespace sparsejax
