// Lists and counts the sites that some windows cover, in sorted order, without listing the windows' cells.
//
// The sites that share a coordinate form a slab, which reaches a run of coordinates along that axis. The runs' ends cut
// the axis into stretches, each reached by the same slabs throughout. The union of those slabs is the same problem with
// one axis less. It is solved once for a stretch, and then copied, or just multiplied if the result is full.
#pragma once

#include <deque>
#include <tuple>

#include "plans/axis_reach.h"
#include "plans/bounds.h"
#include "runtime/scratch.h"

namespace sparsejax {

// Keys in the order of their later fields. The earlier ones have been swept, and no longer count.
struct KeyRange {
  const uint64_t *begin, *end;
};

class Sweep {
 public:
  // Each of the sites to come, at most `sites` of them, must reach some coordinate along every axis.
  Sweep(const std::vector<AxisReach>& along, const Layout& from, const Layout& to, int64_t sites, Keys out)
      : out_(out), spare_(sites) {
    for (size_t axis = 0; axis < along.size(); ++axis) {
      axes_.push_back({along[axis], from.fields[1 + axis], to.fields[1 + axis], Scratch<uint64_t>(sites), {}, {}, {}});
    }
  }

  // Writes as many of the sites reached from one sample as fit, and returns how many there are, up to INT32_MAX.
  int64_t add_sample(KeyRange sites, uint64_t prefix) { return cover(axes_.data(), sites, prefix); }

  int64_t written() const { return written_; }

 private:
  // It reaches the coordinates from `first` and below `end`, whole steps apart.
  struct Slab {
    KeyRange sites;
    int32_t first, end, phase;  // the phase is `first` modulo the step
  };

  struct Stretch {
    const Slab *slabs, *slabs_end;
    int32_t first, end;
  };

  // The sites written at a stretch's first coordinate, which are still to be copied to `next` and the rest.
  struct Repeat {
    int64_t slot, slot_end;
    int32_t first, next, end;
  };

  struct Axis {
    const AxisReach& reach;
    Field from, to;
    Scratch<uint64_t> united;
    std::vector<Slab> slabs;
    std::vector<Stretch> stretches;
    std::deque<Repeat> repeats;  // stays in order of `next`, since each is put back one step later
  };

  bool full() const { return written_ == out_.size; }

  int64_t cover(Axis* axis, KeyRange sites, uint64_t prefix) {
    if (axis == &axes_.back() && axis->reach.step() == 1) return cover_consecutive(*axis, sites, prefix);
    if (axis <= &axes_.back()) return cover_stretches(axis, sites, prefix);
    if (!full()) out_.set(written_++, prefix);
    return 1;
  }

  // The usual last axis, where each site adds what the one before it did not reach.
  int64_t cover_consecutive(const Axis& axis, KeyRange sites, uint64_t prefix) {
    const Keys out = out_;
    int64_t count = 0, next = -kCoordinateLimit, written = written_;
    for (const uint64_t* site = sites.begin; site < sites.end; ++site) {
      const Run run = axis.reach.of(*site);
      const int64_t first = std::max(next, in_range(run.first));
      next = std::max(next, in_range(int64_t{run.first} + run.count - 1) + 1);
      count += next - first;
      uint64_t key = prefix | axis.to.pack(first);
      for (const int64_t end = std::min(written + next - first, out.size); written < end;) out.set(written++, key++);
    }
    written_ = written;
    return std::min<int64_t>(count, INT32_MAX);
  }

  int64_t cover_stretches(Axis* axis, KeyRange sites, uint64_t prefix) {
    find_slabs(*axis, sites);
    find_stretches(*axis);
    const int32_t step = static_cast<int32_t>(axis->reach.step());
    const uint64_t later_fields = (uint64_t{1} << axis->from.shift) - 1;
    int64_t count = 0;
    for (const auto& [slabs, slabs_end, first, end] : axis->stretches) {
      repeat_below(*axis, first);
      if (count >= INT32_MAX && full()) break;
      const int64_t slot = written_;
      const KeyRange united = unite(slabs, slabs_end, later_fields, axis->united.data(), spare_.data());
      const int64_t each = cover(axis + 1, united, prefix | axis->to.pack(first));
      const bool single = first + step >= end;
      count += single ? each : saturating_product(each, (int64_t{end} - first) / step);
      // Mangled keys may reach nothing, and copying nothing would never fill the result.
      if (!single && !full() && written_ > slot)
        axis->repeats.emplace_back() = {slot, written_, first, first + step, end};
    }
    repeat_below(*axis, INT32_MAX);
    return std::min<int64_t>(count, INT32_MAX);
  }

  static void find_slabs(Axis& axis, KeyRange sites) {
    const int64_t step = axis.reach.step();
    const Field field = axis.from;
    axis.slabs.clear();
    for (const uint64_t *begin = sites.begin, *end = begin; begin < sites.end; begin = end) {
      while (++end < sites.end && field.offset(*end) == field.offset(*begin)) continue;
      // A run that leaves the range, which is a fault, stops at the border.
      const Run run = axis.reach.of(*begin);
      const int64_t first = in_range(run.first), last = in_range(axis.reach.last(run));
      const int64_t phase = step == 1 ? 0 : modulo(first, step), excess = step == 1 ? 0 : (last - first) % step;
      axis.slabs.emplace_back() = {{begin, end},
                                   static_cast<int32_t>(first),
                                   static_cast<int32_t>(last - excess + step),
                                   static_cast<int32_t>(phase)};
    }
    if (step == 1) return;
    std::sort(axis.slabs.begin(), axis.slabs.end(), [](const Slab& a, const Slab& b) {
      return std::tie(a.phase, a.first, a.end) < std::tie(b.phase, b.first, b.end);
    });
  }

  // Runs of one phase begin and end in the same order, so the slabs that reach a coordinate are consecutive.
  static void find_stretches(Axis& axis) {
    axis.stretches.clear();
    const Slab *oldest = axis.slabs.data(), *next = oldest, *const stop = oldest + axis.slabs.size();
    auto next_in_phase = [&] { return next < stop && next->phase == oldest->phase; };
    for (int32_t first = 0, end = 0; oldest < stop; first = end) {
      if (oldest == next) first = next->first;
      while (next_in_phase() && next->first <= first) ++next;
      end = next_in_phase() ? std::min(oldest->end, next->first) : oldest->end;
      axis.stretches.emplace_back() = {oldest, next, first, end};
      while (oldest < next && oldest->end <= end) ++oldest;
    }
    if (axis.reach.step() == 1) return;
    std::sort(axis.stretches.begin(), axis.stretches.end(),
              [](const Stretch& a, const Stretch& b) { return a.first < b.first; });
  }

  // Merges the slabs' sites by the bits in `fields`, without duplicates. Both buffers have room for them all.
  static KeyRange unite(const Slab* slabs, const Slab* end, uint64_t fields, uint64_t* to, uint64_t* spare) {
    if (end - slabs == 1) return slabs->sites;
    const Slab* middle = slabs + (end - slabs) / 2;
    KeyRange a = unite(slabs, middle, fields, spare, to);
    KeyRange b = unite(middle, end, fields, spare + (a.end - a.begin), to);
    uint64_t* next = to;
    while (a.begin < a.end && b.begin < b.end) {
      const uint64_t left = *a.begin & fields, right = *b.begin & fields;
      const uint64_t least = *next++ = std::min(left, right);
      a.begin += left == least;
      b.begin += right == least;
    }
    for (KeyRange rest = a.begin < a.end ? a : b; rest.begin < rest.end;) *next++ = *rest.begin++ & fields;
    return {to, next};
  }

  void repeat_below(Axis& axis, int32_t coordinate) {
    while (!axis.repeats.empty() && axis.repeats.front().next < coordinate) {
      Repeat repeat = axis.repeats.front();
      axis.repeats.pop_front();
      const Keys out = out_;
      const uint64_t distance = axis.to.pack(repeat.next) - axis.to.pack(repeat.first);
      const int64_t size = std::min(repeat.slot_end - repeat.slot, out.size - written_);
      for (int64_t i = 0, to = written_; i < size; ++i) out.set(to + i, out[repeat.slot + i] + distance);
      written_ += size;
      repeat.next += static_cast<int32_t>(axis.reach.step());
      if (repeat.next < repeat.end && !full()) axis.repeats.push_back(repeat);
    }
  }

  const Keys out_;
  int64_t written_ = 0;
  Scratch<uint64_t> spare_;
  std::vector<Axis> axes_;
};

}  // namespace sparsejax
