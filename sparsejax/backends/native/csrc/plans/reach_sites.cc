// Finds the distinct sites that a window reaches from a grid, in sorted order.
#include "plans/sweep.h"

namespace sparsejax {
namespace {

struct Survey {
  Bounds bounds;     // of the sites reached
  int64_t reaching;  // how many of the grid's sites reach any
  int64_t far_slot;  // the first that reaches out of range, or the number of keys
};

// Copies the keys of the sites that reach any to `reaching`.
template <int kAxes>
Survey survey(Keys keys, int64_t sites, const AxisReach* along, uint64_t* __restrict reaching) {
  Survey found{{}, 0, keys.size};
  for (int64_t slot = 0; slot < sites; ++slot) {
    const uint64_t key = keys[slot];
    Run runs[kAxes];
    bool reaches = true, far = false;
    for (int axis = 0; axis < kAxes; ++axis) reaches &= (runs[axis] = along[axis].of(key)).count > 0;
    if (!reaches) continue;
    reaching[found.reaching++] = key;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t low = runs[axis].first, high = along[axis].last(runs[axis]);
      found.bounds.include(axis, low, high);
      far |= (low < -kCoordinateLimit) | (high > kCoordinateLimit);
    }
    if (far) found.far_slot = std::min(found.far_slot, slot);
  }
  return found;
}

}  // namespace

int64_t reach_sites(SortedGrid grid, const Reach& reach, int64_t batch_size, SortedGrid out, int32_t* far_slot) {
  const int axes = reach.window.axes;
  const int64_t sites = grid.keys.sites();
  const Layout from(grid.box, axes);
  std::vector<AxisReach> along;
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t extent = reach.out_shape[axis];
    const Interval wanted = extent ? Interval{0, extent - 1} : Interval{INT64_MIN, INT64_MAX};
    along.emplace_back(reach.window.along[axis], reach.transposed, from.fields[1 + axis], sites, wanted);
  }

  const Scratch<uint64_t> reaching(sites);
  constexpr decltype(&survey<1>) kByAxes[] = {survey<1>, survey<2>, survey<3>, survey<4>};
  const Survey found = kByAxes[axes - 1](grid.keys, sites, along.data(), reaching.data());
  *far_slot = static_cast<int32_t>(found.far_slot);
  const Layout to = found.bounds.write_box(out.box, axes, batch_size);

  Sweep sweep(along, from, to, sites, out.keys);
  int64_t count = 0;
  for (const uint64_t *begin = reaching.data(), *next = begin, *end = begin + found.reaching; begin < end;
       begin = next) {
    const int64_t sample = from.fields[0].offset(*begin);
    while (next < end && from.fields[0].offset(*next) == sample) ++next;
    count += sweep.add_sample({begin, next}, to.fields[0].pack(sample));
  }
  for (int64_t slot = sweep.written(); slot < out.keys.size; ++slot) out.keys.set(slot, kPaddingKey);
  return count;
}

}  // namespace sparsejax
