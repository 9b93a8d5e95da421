// Finds the distinct sites that a window reaches from a grid, in sorted order.
#include <numeric>
#include <vector>

#include "plans/bounds.h"
#include "plans/plans.h"
#include "plans/radix_sort.h"

namespace sparsejax {
namespace {

// The coordinates that one site reaches along one axis: `count` of them, from `first` up in equal steps.
struct Run {
  int32_t first, count;
};

class AxisReach {
 public:
  AxisReach(const Reach& reach, int axis)
      : axis_(reach.window.along[axis]),
        transposed_(reach.transposed),
        extent_(reach.out_shape[axis]),
        period_(axis_.stride / std::gcd(axis_.stride, axis_.dilation)),
        step_(transposed_ ? axis_.dilation : axis_.dilation * period_ / axis_.stride) {}

  int64_t step() const { return step_; }
  int64_t last(Run run) const { return run.first + (run.count - 1) * step_; }

  Run from(int64_t coordinate) const {
    auto [first, count] = transposed_ ? fine_run(coordinate) : coarse_run(coordinate);
    if (extent_ && first < 0) {
      const int64_t skipped = ceil_div(-first, step_);
      first += skipped * step_;
      count -= skipped;
    }
    if (extent_ && first + (count - 1) * step_ >= extent_)
      count = first < extent_ ? ceil_div(extent_ - first, step_) : 0;
    // A run that starts farther out than this is wholly out of range, and stays so.
    constexpr int64_t kFar = kCoordinateLimit + kCoordinateLimit / 2;
    return {static_cast<int32_t>(std::clamp(first, -kFar, kFar)), static_cast<int32_t>(std::max<int64_t>(count, 0))};
  }

 private:
  std::pair<int64_t, int64_t> fine_run(int64_t coarse) const {
    return {axis_.stride * coarse - axis_.padding, axis_.size};
  }

  std::pair<int64_t, int64_t> coarse_run(int64_t fine) const {
    for (int64_t tap = axis_.size - 1; tap >= std::max<int64_t>(axis_.size - period_, 0); --tap) {
      const int64_t scaled = fine + axis_.padding - axis_.dilation * tap;
      if (scaled % axis_.stride == 0) return {scaled / axis_.stride, tap / period_ + 1};
    }
    return {0, 0};
  }

  Window::Axis axis_;
  bool transposed_;
  int64_t extent_, period_, step_;
};

// Division is slow, so an axis whose box is narrower than the sites are many works each run out once.
class AxisRuns : public AxisReach {
 public:
  AxisRuns(const Reach& reach, int axis, Field field, int64_t sites) : AxisReach(reach, axis), field_(field) {
    for (int64_t i = 0; field.span < sites && i <= field.span; ++i) known_.push_back(from(field.least + i));
  }

  Run of(uint64_t key) const {
    const uint64_t offset = field_.offset(key);
    return offset < known_.size() ? known_[offset] : from(field_.least + offset);
  }

 private:
  Field field_;
  std::vector<Run> known_;
};

}  // namespace

int64_t reach_sites(SortedGrid grid, const Reach& reach, int64_t batch_size, SortedGrid out, int32_t* far_slot,
                    const Workers& workers) {
  struct Entry {
    uint64_t key;
  };
  const int axes = reach.window.axes;
  const int64_t sites = grid.keys.sites();
  const Layout from(grid.box, axes);
  std::vector<AxisRuns> along;
  for (int axis = 0; axis < axes; ++axis) along.emplace_back(reach, axis, from.fields[1 + axis], sites);

  Run runs[kMostAxes] = {};
  auto find_runs = [&](uint64_t key) {
    int64_t reached = 1;
    for (int axis = 0; axis < axes; ++axis) reached *= (runs[axis] = along[axis].of(key)).count;
    return reached;
  };

  Bounds bounds;
  int64_t total = 0, far = grid.keys.size;
  for (int64_t slot = 0; slot < sites; ++slot) {
    const int64_t reached = find_runs(grid.keys[slot]);
    total += reached;
    for (int axis = 0; reached && axis < axes; ++axis) {
      const int64_t low = runs[axis].first, high = along[axis].last(runs[axis]);
      bounds.include(axis, low, high);
      if (low < -kCoordinateLimit || high > kCoordinateLimit) far = std::min(far, slot);
    }
  }
  *far_slot = static_cast<int32_t>(far);
  const Layout to = bounds.write_box(out.box, axes, batch_size);

  Scratch<Entry> entries(total);
  Entry* next = entries.data();
  for (int64_t slot = 0; slot < sites; ++slot) {
    if (!find_runs(grid.keys[slot])) continue;
    // Each axis in turn multiplies this site's keys by its run, the first copy last since the others read it.
    int64_t made = 1;
    next->key = to.fields[0].pack(from.fields[0].offset(grid.keys[slot]));
    for (int axis = 0; axis < axes; made *= runs[axis++].count) {
      for (int64_t copy = runs[axis].count - 1; copy >= 0; --copy) {
        const uint64_t bits = to.fields[1 + axis].pack(in_range(runs[axis].first + copy * along[axis].step()));
        for (int64_t i = 0; i < made; ++i) next[copy * made + i].key = next[i].key | bits;
      }
    }
    next += made;
  }
  radix_sort(entries, total, workers);
  return write_distinct(entries, total, out.keys, [](int64_t, int64_t) {});
}

}  // namespace sparsejax
