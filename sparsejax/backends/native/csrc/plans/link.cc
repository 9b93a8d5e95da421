// Finds each tap's pairs by merging two sorted grids. Taps that differ only along the last axis form a line,
// and their sites are neighbours in sorted order, so one merge serves a whole line.
#include "plans/plans.h"
#include "runtime/scratch.h"

namespace sparsejax {
namespace {

template <int kAxes>
void link_line(int64_t line, SortedGrid fine, SortedGrid coarse, const Window& window, Pairs pairs, int32_t* counts) {
  const Layout from(coarse.box, kAxes), to(fine.box, kAxes);
  const Window::Axis along = window.along[kAxes - 1];
  const int64_t first_tap = line * along.size;

  // A field of a coarse key, times `scale` plus `offset`, is that field of the line's first fine key.
  int64_t scale[1 + kAxes], offset[1 + kAxes];
  for (int i = kAxes; i >= 0; --i) {
    const Window::Axis axis = i ? window.along[i - 1] : Window::Axis{1, 1, 0, 1};
    const int64_t tap = i == kAxes ? 0 : line % axis.size;
    if (i < kAxes) line /= axis.size;
    scale[i] = axis.stride;
    offset[i] = axis.stride * from.fields[i].least - axis.padding + axis.dilation * tap - to.fields[i].least;
  }

  std::fill_n(counts, along.size, 0);
  const int64_t fine_sites = fine.keys.sites(), coarse_sites = coarse.keys.sites();
  const int64_t reach = along.dilation * (along.size - 1);
  int64_t cursor = 0;
  for (int64_t slot = 0; slot < coarse_sites; ++slot) {
    const uint64_t key = coarse.keys[slot];
    auto field = [&](int i) { return from.fields[i].offset(key) * scale[i] + offset[i]; };
    uint64_t prefix = 0;
    bool inside = true;
    for (int i = 0; i < kAxes; ++i) {
      inside &= static_cast<uint64_t>(field(i)) <= static_cast<uint64_t>(to.fields[i].span);
      prefix |= static_cast<uint64_t>(field(i)) << to.fields[i].shift;
    }
    const int64_t start = field(kAxes);
    const int64_t low = std::max<int64_t>(start, 0), high = std::min(start + reach, to.fields[kAxes].span);
    if (!inside || low > high) continue;
    while (cursor < fine_sites && fine.keys[cursor] < prefix + low) ++cursor;
    for (int64_t match = cursor; match < fine_sites && fine.keys[match] <= prefix + high; ++match) {
      uint64_t tap = fine.keys[match] - prefix - start;
      if (along.dilation > 1) {
        if (tap % along.dilation) continue;
        tap /= along.dilation;
      }
      // Sound grids pass both tests. Duplicates and keys out of order may not.
      if (tap >= static_cast<uint64_t>(along.size) || counts[tap] == pairs.capacity) continue;
      const int64_t at = (first_tap + tap) * pairs.capacity + counts[tap]++;
      pairs.fine[at] = static_cast<int32_t>(match);
      pairs.coarse[at] = static_cast<int32_t>(slot);
    }
  }

  for (int64_t tap = 0; tap < along.size; ++tap) {
    pairs.counts[first_tap + tap] = counts[tap];
    for (int32_t* slots : {pairs.fine, pairs.coarse}) {
      std::fill_n(slots + (first_tap + tap) * pairs.capacity + counts[tap], pairs.capacity - counts[tap], -1);
    }
  }
}

}  // namespace

void link(SortedGrid fine, SortedGrid coarse, const Window& window, Pairs pairs, const Workers& workers) {
  constexpr decltype(&link_line<1>) kByAxes[] = {link_line<1>, link_line<2>, link_line<3>, link_line<4>};
  const int axes = window.axes;
  int64_t lines = 1;
  for (int i = 0; i + 1 < axes; ++i) lines *= window.along[i].size;
  // Each worker counts on cache lines of its own.
  const int64_t counts_stride = round_up(window.along[axes - 1].size, 32);
  Scratch<int32_t> counts(workers.size() * counts_stride);
  workers.run(lines, [&](int64_t line, int64_t worker) {
    kByAxes[axes - 1](line, fine, coarse, window, pairs, &counts[worker * counts_stride]);
  });
}

}  // namespace sparsejax
