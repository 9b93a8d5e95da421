// Finds each tap's pairs between two sorted grids, in one of two ways, whichever has less to look at.
#include <utility>

#include "plans/axis_reach.h"
#include "runtime/scratch.h"

namespace sparsejax {
namespace {

constexpr int64_t kMostScannedDilation = 16;  // past it, the sites between two taps may be too many to step over

// Pairs in the order they were found. Within one tap that is the order of both grids.
class Found {
 public:
  struct Pair {
    int32_t fine, coarse, tap;
  };

  explicit Found(int64_t room) : pairs_(room), room_(room) {}
  Pair* begin() const { return pairs_.data(); }
  Pair* limit() const { return begin() + room_; }

 private:
  Scratch<Pair> pairs_;
  int64_t room_;
};

// Sorts found pairs by tap into `out`, from its pair `first` on. `ends` comes with each tap's count, and is left with
// each tap's end.
void place(const Found::Pair* begin, const Found::Pair* end, int32_t* ends, int64_t taps, int64_t first, Pairs out) {
  for (int64_t tap = 0; tap < taps; ++tap) first += std::exchange(ends[tap], static_cast<int32_t>(first));
  for (const Found::Pair* pair = begin; pair < end; ++pair) {
    const int32_t at = ends[pair->tap]++;
    out.fine[at] = pair->fine;
    out.coarse[at] = pair->coarse;
  }
}

// Taps that differ only along the last axis form a strip. Their sites are neighbours in sorted order, so one merge of
// the two grids serves a whole strip. Returns the end of what it found.
template <int kAxes, bool kDilated>
Found::Pair* merge_strip(int64_t strip, SortedGrid fine, SortedGrid coarse, const Window& window, const Found& found,
                         int32_t* counts) {
  const Layout from(coarse.box, kAxes), to(fine.box, kAxes);
  const Window::Axis along = window.along[kAxes - 1];

  // A field of a coarse key, times `scale` plus `offset`, is that field of the strip's first fine key.
  int64_t scale[1 + kAxes], offset[1 + kAxes];
  for (int i = kAxes; i >= 0; --i) {
    const Window::Axis axis = i ? window.along[i - 1] : Window::Axis{1, 1, 0, 1};
    const int64_t tap = i == kAxes ? 0 : strip % axis.size;
    if (i < kAxes) strip /= axis.size;
    scale[i] = axis.stride;
    offset[i] = axis.stride * from.fields[i].least - axis.padding + axis.dilation * tap - to.fields[i].least;
  }

  std::fill_n(counts, along.size, 0);
  const int64_t fine_sites = fine.keys.sites(), coarse_sites = coarse.keys.sites();
  const int64_t reach = along.dilation * (along.size - 1);
  Found::Pair *next = found.begin(), *const limit = found.limit();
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
    // Distances count from the strip's first tap. So that duplicates and keys out of order take no longer than sound
    // ones, a plain strip looks at one site for each tap, and a dilated one stops where the distances do not grow.
    const uint64_t origin = prefix + start, farthest = high - start;
    const int64_t end = kDilated ? fine_sites : std::min(fine_sites, cursor + along.size);
    [[maybe_unused]] uint64_t nearest = 0;
    for (int64_t match = cursor; match < end; ++match) {
      const uint64_t distance = fine.keys[match] - origin;
      if (distance > farthest || next == limit) break;
      uint64_t tap = distance;
      if constexpr (kDilated) {
        if (distance < nearest) break;
        nearest = distance + 1;
        tap /= along.dilation;
        if (distance % along.dilation) {
          if (along.dilation <= kMostScannedDilation) continue;
          nearest = (tap + 1) * along.dilation;
          if (nearest > farthest) break;
          match = fine.keys.skip_below(origin + nearest, match + 1) - 1;
          continue;
        }
      }
      ++counts[tap];
      *next++ = {static_cast<int32_t>(match), static_cast<int32_t>(slot), static_cast<int32_t>(tap)};
    }
  }
  return next;
}

// Hands out places in the result to tasks in the order of their numbers, which is the order in which they start.
class Places {
 public:
  explicit Places(int64_t capacity) : capacity_(capacity) {}

  // The first of `size` places, or -1 if they do not fit.
  int64_t take(int64_t task, int64_t size) {
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [&] { return turn_ == task; });
    ++turn_;
    changed_.notify_all();
    return size > capacity_ - taken_ ? -1 : std::exchange(taken_, taken_ + size);
  }

 private:
  const int64_t capacity_;
  int64_t turn_ = 0, taken_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Fills in the pairs of the first `strips` strips.
void link_by_merging(SortedGrid fine, SortedGrid coarse, const Window& window, int64_t strips, Pairs out,
                     const Workers& workers) {
  constexpr decltype(&merge_strip<1, false>) kMerges[][2] = {{merge_strip<1, false>, merge_strip<1, true>},
                                                             {merge_strip<2, false>, merge_strip<2, true>},
                                                             {merge_strip<3, false>, merge_strip<3, true>},
                                                             {merge_strip<4, false>, merge_strip<4, true>}};
  const auto merge = kMerges[window.axes - 1][window.along[window.axes - 1].dilation > 1];
  const int64_t taps = window.along[window.axes - 1].size;
  const int64_t room = std::min(out.capacity, taps * std::min(fine.keys.sites(), coarse.keys.sites()));
  const int64_t threads = std::min(workers.size(), strips), stride = round_up(taps, 32);  // whole cache lines each
  const Scratch<int32_t> counts(threads * stride);
  std::vector<Found> found;
  for (int64_t i = 0; i < threads; ++i) found.emplace_back(room);
  Places places(out.capacity);
  workers.run(strips, [&](int64_t strip, int64_t worker) {
    int32_t* ends = &counts[worker * stride];
    const Found::Pair* end = merge(strip, fine, coarse, window, found[worker], ends);
    const int64_t first = places.take(strip, end - found[worker].begin());
    if (first >= 0) place(found[worker].begin(), end, ends, taps, first, out);
    for (int64_t tap = 0; tap < taps; ++tap) out.tap_starts[strip * taps + tap + 1] = first >= 0 ? ends[tap] : -1;
  });
  for (int64_t tap = 0; tap < strips * taps; ++tap) {
    out.tap_starts[tap + 1] = std::max(out.tap_starts[tap], out.tap_starts[tap + 1]);
  }
}

// Looks up the few windows that hold each fine site.
void link_by_searching(SortedGrid fine, SortedGrid coarse, const Window& window, Pairs out) {
  const int axes = window.axes;
  const int64_t fine_sites = fine.keys.sites(), coarse_sites = coarse.keys.sites();
  const Layout from(fine.box, axes), to(coarse.box, axes);
  std::vector<AxisReach> along;
  for (int axis = 0; axis < axes; ++axis) {
    const Field wanted = to.fields[1 + axis];
    along.emplace_back(window.along[axis], false, from.fields[1 + axis], fine_sites,
                       Interval{wanted.least, wanted.least + wanted.span});
  }

  const Found found(out.capacity);
  Found::Pair* next = found.begin();
  int32_t* counts = out.tap_starts + 1;
  std::fill_n(counts, window.taps(), 0);
  for (int64_t slot = 0, match = 0; slot < fine_sites && coarse_sites; ++slot) {
    const uint64_t key = fine.keys[slot];
    const int64_t sample = from.fields[0].least + from.fields[0].offset(key);
    Run runs[kMostAxes];
    int64_t windows = 1;
    for (int axis = 0; axis < axes; ++axis) windows *= (runs[axis] = along[axis].of(key)).count;
    for (int64_t choice = 0; choice < windows; ++choice) {
      uint64_t wanted = to.fields[0].pack(sample);
      int64_t tap = 0, rest = choice;
      for (int axis = 0; axis < axes; ++axis) {
        const int64_t steps = rest ? rest % runs[axis].count : 0;
        if (rest) rest /= runs[axis].count;
        wanted |= to.fields[1 + axis].pack(runs[axis].first + steps * along[axis].step());
        tap = tap * window.along[axis].size + runs[axis].tap + steps * along[axis].tap_step();
      }
      // Neighbouring sites mostly share their window.
      if (coarse.keys[match] != wanted) match = std::min(coarse.keys.lower_bound(wanted), coarse_sites - 1);
      if (coarse.keys[match] != wanted || next == found.limit()) continue;
      ++counts[tap];
      *next++ = {static_cast<int32_t>(slot), static_cast<int32_t>(match), static_cast<int32_t>(tap)};
    }
  }
  place(found.begin(), next, counts, window.taps(), 0, out);
}

// Whether each tap has the pairs of the opposite tap with their ends swapped, as in an odd submanifold window.
bool is_mirrored(SortedGrid fine, SortedGrid coarse, const Window& window) {
  auto centred = [](Window::Axis axis) {
    return axis.stride == 1 && 2 * axis.padding == axis.dilation * (axis.size - 1);
  };
  return fine.keys.words == coarse.keys.words && fine.box == coarse.box &&
         std::all_of(window.along, window.along + window.axes, centred);
}

// Gives each tap from `first_mirrored` on the pairs of its opposite, and marks the entries after the last pair.
void complete(Pairs out, int64_t first_mirrored, int64_t taps, const Workers& workers) {
  int32_t* starts = out.tap_starts;
  for (int64_t tap = first_mirrored; tap < taps; ++tap) {
    const int64_t size = starts[taps - tap] - starts[taps - tap - 1];
    starts[tap + 1] = static_cast<int32_t>(std::min(starts[tap] + size, out.capacity));
  }
  workers.run(2, [&](int64_t end, int64_t) {
    int32_t *to = end ? out.fine : out.coarse, *from = end ? out.coarse : out.fine;
    for (int64_t tap = first_mirrored; tap < taps; ++tap) {
      std::copy_n(from + starts[taps - tap - 1], starts[tap + 1] - starts[tap], to + starts[tap]);
    }
  });
  constexpr int64_t kShare = 1 << 18;
  workers.run(ceil_div(out.capacity - starts[taps], kShare), [&](int64_t share, int64_t) {
    const int64_t first = starts[taps] + share * kShare;
    for (int32_t* slots : {out.fine, out.coarse})
      std::fill_n(slots + first, std::min(kShare, out.capacity - first), -1);
  });
}

}  // namespace

void link(SortedGrid fine, SortedGrid coarse, const Window& window, Pairs out, const Workers& workers) {
  constexpr int64_t kSearchCost = 16;  // in steps of a merge
  constexpr int64_t kFewSites = 1024;
  const int64_t taps = window.taps(), strip_taps = window.along[window.axes - 1].size, strips = taps / strip_taps;
  const int64_t sites = fine.keys.sites() + coarse.keys.sites();
  int64_t searches = fine.keys.sites();  // taps and each grid's sites are below 2^31, so no product here overflows
  for (int axis = 0; axis < window.axes; ++axis) searches *= AxisReach::most(window.along[axis], false);
  int64_t linked_taps = taps;
  out.tap_starts[0] = 0;
  if (strips * sites / kSearchCost > searches) {
    link_by_searching(fine, coarse, window, out);
  } else {
    const int64_t merged = is_mirrored(fine, coarse, window) ? ceil_div(strips, 2) : strips;
    // Threads take turns after each strip, which for many strips over few sites costs far more than the merges.
    const Workers alone(1, nullptr);
    link_by_merging(fine, coarse, window, merged, out, sites < std::min(merged, kFewSites) ? alone : workers);
    linked_taps = merged * strip_taps;
  }
  complete(out, linked_taps, taps, workers);
}

}  // namespace sparsejax
