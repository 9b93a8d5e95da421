// Finds the distinct sites among some rows, or among those that a window reaches, in sorted order.
#include <numeric>
#include <vector>

#include "plans.h"
#include "radix_sort.h"

namespace sparsejax {
namespace {

int64_t in_range(int64_t coordinate) { return std::clamp(coordinate, -kCoordinateLimit, kCoordinateLimit); }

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

// Writes as many distinct keys as fit, tells `visit` each entry's site, and returns how many sites there are.
template <class Entry, class Visit>
int64_t write_distinct(const Scratch<Entry>& sorted, int64_t size, Keys out, Visit visit) {
  int64_t sites = 0;
  for (int64_t i = 0; i < size; ++i) {
    sites += i == 0 || sorted[i].key != sorted[i - 1].key;
    if (sites <= out.size) out.set(sites - 1, sorted[i].key);
    visit(i, sites - 1);
  }
  for (int64_t i = sites; i < out.size; ++i) out.set(i, kPaddingKey);
  return sites;
}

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

int64_t sort_sites(Rows rows, int64_t batch_size, SortedGrid out, int32_t* order, int32_t* numbers,
                   const Workers& workers) {
  struct __attribute__((packed)) Entry {
    uint64_t key;
    int32_t row;
  };
  Bounds bounds;
  int64_t active = 0;
  for (int64_t row = 0; row < rows.size; ++row) {
    if (!rows.mask[row]) continue;
    ++active;
    for (int axis = 0; axis < rows.axes; ++axis) {
      bounds.include(axis, rows.coords[row * rows.axes + axis], rows.coords[row * rows.axes + axis]);
    }
  }
  const Layout layout = bounds.write_box(out.box, rows.axes, batch_size);

  Scratch<Entry> entries(active);
  for (int64_t row = 0, entry = 0, padding = active; row < rows.size; ++row) {
    if (!rows.mask[row]) {
      numbers[padding] = static_cast<int32_t>(rows.size);
      order[padding++] = static_cast<int32_t>(row);
      continue;
    }
    uint64_t key = layout.fields[0].pack(std::clamp<int64_t>(rows.batch[row], 0, batch_size - 1));
    for (int axis = 0; axis < rows.axes; ++axis) {
      key |= layout.fields[1 + axis].pack(in_range(rows.coords[row * rows.axes + axis]));
    }
    entries[entry++] = {key, static_cast<int32_t>(row)};
  }
  radix_sort(entries, active, workers);
  return write_distinct(entries, active, out.keys, [&](int64_t i, int64_t site) {
    order[i] = entries[i].row;
    numbers[i] = static_cast<int32_t>(site);
  });
}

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
