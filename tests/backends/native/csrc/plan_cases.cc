// The plan builders, against plain enumeration and on garbage.
#include <array>
#include <set>

#include "harness.h"

namespace sparsejax {
namespace {

using Site = std::array<int32_t, 1 + kMostAxes>;  // the sample, then the coordinates
using Sites = std::set<Site>;
constexpr int kSamples = 2;
constexpr int64_t kUnbounded[kMostAxes] = {};

Grid grid_of(const Sites& sites, int axes) {
  const int64_t rows = sites.size() + 1;
  Integers coords(rows * axes), batch(rows), numbers(rows);
  std::unique_ptr<bool[]> mask(new bool[rows]());
  Grid grid(rows, axes);
  for (const Site& site : sites) {
    std::copy_n(&site[1], axes, &coords[grid.active * axes]);
    batch[grid.active] = site[0];
    mask[grid.active++] = true;
  }
  sort_sites({coords.data(), batch.data(), mask.get(), rows, axes}, kSamples, grid.sorted(), grid.rows.data(),
             numbers.data(), Threads(1).workers);
  return grid;
}

Sites random_sites(int count, int axes, int extent) {
  Sites sites;
  for (int i = 0; i < count; ++i) {
    Site site{draw(0, kSamples - 1)};
    for (int axis = 1; axis <= axes; ++axis) site[axis] = draw(-extent, extent);
    sites.insert(site);
  }
  return sites;
}

Window random_window(int axes) {
  Window window{{}, axes};
  for (int i = 0; i < axes; ++i)
    window.along[i] = {draw(1, 6 - axes), draw(1, 4), draw(0, 3), std::max(draw(-3, 6), 1)};
  return window;
}

// Moves a site through a tap, and says whether that leads anywhere.
bool follow(Site& site, const Window& window, int64_t tap, bool transposed) {
  for (int i = window.axes; i > 0; tap /= window.along[--i].size) {
    const auto [size, stride, padding, dilation] = window.along[i - 1];
    const int64_t offset = dilation * (tap % size) - padding;
    if (!transposed && (site[i] - offset) % stride) return false;
    site[i] = transposed ? stride * site[i] + offset : (site[i] - offset) / stride;
  }
  return true;
}

void reach_random_sites() {
  ++cases;
  const int axes = draw(1, kMostAxes), extent = draw(0, 1) ? 3 : 20;
  const Sites sites = random_sites(draw(0, 12), axes, extent);
  int64_t shape[kMostAxes];
  std::fill_n(shape, kMostAxes, draw(0, 1) * extent);
  const Reach reach{random_window(axes), draw(0, 1) == 1, shape};
  Sites reached;
  for (int64_t tap = 0; tap < reach.window.taps(); ++tap) {
    for (Site site : sites) {
      auto inside = [&](int32_t coordinate) { return !shape[0] || (coordinate >= 0 && coordinate < extent); };
      if (follow(site, reach.window, tap, reach.transposed) && std::all_of(&site[1], &site[1] + axes, inside)) {
        reached.insert(site);
      }
    }
  }
  Grid in = grid_of(sites, axes), expected = grid_of(reached, axes), out(draw(1, 2 * reached.size() + 1), axes);
  int32_t far;
  expect(reach_sites(in.sorted(), reach, kSamples, out.sorted(), &far) == expected.active, "the number of sites");
  expect(out.box == expected.box && far == in.active + 1, "the box");
  for (int64_t slot = 0; slot < out.sorted().keys.size; ++slot) {
    expect(out.sorted().keys[slot] == expected.sorted().keys[std::min(slot, expected.active)], "the first sites");
  }
}

// Small windows are merged, wide ones are searched, a centred one on a single grid is mirrored, and a much dilated one
// skips the sites between its taps.
void link_random_sites() {
  ++cases;
  const int kind = draw(0, 3), axes = draw(1, kind == 3 ? 2 : kMostAxes);
  Window window = random_window(axes);
  for (int i = 0; i < axes && kind; ++i) {
    Window::Axis& axis = window.along[i];
    if (kind == 1) axis.stride = 1, axis.padding = axis.dilation * ((axis.size - 1) / 2);
    if (kind == 2 && !i) axis.size = draw(40, 90), axis.stride = draw(30, 90);
    if (kind == 3 && i == axes - 1) axis.dilation = draw(14, 24), axis.padding = draw(0, 40);
  }
  const Sites fine_sites = kind == 3 ? random_sites(99, axes, 30) : random_sites(draw(0, 30), axes, 4);
  const Sites coarse_sites = kind == 1 ? fine_sites : random_sites(draw(0, 30), axes, 1);
  Integers fine, coarse, starts{0};
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    int slot = 0;
    for (Site site : coarse_sites) {
      follow(site, window, tap, true);
      if (const auto found = fine_sites.find(site); found != fine_sites.end()) {
        fine.push_back(std::distance(fine_sites.begin(), found));
        coarse.push_back(slot);
      }
      ++slot;
    }
    starts.push_back(fine.size());
  }
  const int64_t capacity = fine.size() + draw(0, 3);
  for (Integers* slots : {&fine, &coarse}) slots->resize(capacity, -1);

  Grid from = grid_of(fine_sites, axes), to = grid_of(coarse_sites, axes);
  Integers our_fine(capacity, 7), our_coarse(capacity, 7), our_starts(starts.size(), 7);
  link(from.sorted(), (kind == 1 ? from : to).sorted(), window,
       {our_fine.data(), our_coarse.data(), our_starts.data(), capacity}, Threads(draw(1, 3)).workers);
  expect(our_fine == fine && our_coarse == coarse && our_starts == starts, "the pairs");
}

// Two sites, one cell apart along each axis.
void count_vast_windows(Window::Axis along, int axes, bool transposed, int64_t expected) {
  ++cases;
  Grid in = grid_of({{0, 0, 0, 0, 0}, {0, 1, 1, 1, 1}}, axes), out(10, axes);
  int32_t far;
  const Reach reach{{{along, along, along, along}, axes}, transposed, kUnbounded};
  expect(reach_sites(in.sorted(), reach, kSamples, out.sorted(), &far) == expected, "the count of a vast window");
}

// Each would take minutes if `link` stepped over every site under a window.
void link_long_lines() {
  constexpr int64_t kSites = 1 << 17;
  for (bool duplicates : {false, true}) {
    ++cases;
    Grid line(kSites, 1);
    line.box[3] = kSites - 1;
    for (int64_t slot = 0; slot < kSites; ++slot) line.sorted().keys.set(slot, duplicates ? 0 : slot);
    Integers fine(2 * kSites), coarse(2 * kSites), starts(3);
    link(line.sorted(), line.sorted(), {{{2, 1, 0, kSites / 2}}, 1},
         {fine.data(), coarse.data(), starts.data(), 2 * kSites}, Threads(1).workers);
    expect(duplicates || starts == Integers{0, kSites, kSites + kSites / 2}, "the pairs of a dilated window");
  }
}

// Points at 0, 1, 2 and so on, searched with a window of three.
void search(int points, int capacity) {
  ++cases;
  std::vector<float> places;
  std::vector<uint32_t> keys(points), lines(points), depths;
  Integers rows, index, taps, splits{0};
  for (int i = 0; i < points; ++i) {
    places.push_back(i);
    rows.push_back(i);
    keys.push_back(i + 9);
    depths.insert(depths.end(), {keys.back() - 3, keys.back() + 3});
    for (int j = std::max(i - 1, 0); j < std::min(i + 2, points); ++j) {
      index.push_back(j);
      taps.push_back(j - i + 1);
    }
    splits.push_back(index.size());
  }
  index.resize(capacity);
  taps.resize(capacity);

  Threads threads(3);
  const float rule[] = {1, 0, 1.53f};
  const int64_t size = 3;
  Integers our_index(capacity, 7), our_taps(capacity, 7), our_splits(points + 1, 7);
  find_neighbors({{keys.data(), points},
                  places.data(),
                  rows.data(),
                  places.data(),
                  lines.data(),
                  depths.data(),
                  rule,
                  &size,
                  points,
                  1,
                  false},
                 {our_index.data(), our_taps.data(), our_splits.data(), capacity}, threads.workers);
  expect(our_index == index && our_taps == taps && our_splits == splits, "the search");
}

void plan_from_garbage() {
  ++cases;
  Threads threads(2);
  Grid fine(50), coarse(70), out(30);
  for (Grid* grid : {&fine, &coarse}) {
    for (uint32_t& word : grid->words) word = draw(0, 2) ? draw(0, 3) : generator();
    for (int32_t& bound : grid->box) bound = draw(0, 2) ? draw(-3, 9) : static_cast<int32_t>(generator());
  }
  const int64_t size = draw(0, 1) ? 3 : 99;
  const Window window{{{size, draw(0, 1) ? 1 : size, 1, 1}, {3, 1, 1, draw(1, 2)}}, 2};
  const int64_t shape[] = {draw(0, 9), draw(0, 9)};
  const int64_t capacity = draw(1, 99);
  Integers sources(capacity), targets(capacity), starts(window.taps() + 1);
  int32_t far;
  link(fine.sorted(), (draw(0, 1) ? fine : coarse).sorted(), window,
       {sources.data(), targets.data(), starts.data(), capacity}, threads.workers);
  reach_sites(fine.sorted(), {window, draw(0, 1) == 1, shape}, 1, out.sorted(), &far);
  expect(!starts[0] && std::is_sorted(starts.begin(), starts.end()) && starts.back() <= capacity, "the taps' starts");
}

}  // namespace

void run_plan_cases() {
  for (int i = 0; i < 300; ++i) reach_random_sites();
  for (int i = 0; i < 300; ++i) link_random_sites();
  link_long_lines();
  count_vast_windows({1000, 1, 0, 1}, 3, false, 2 * 1000 * 1000 * 1000 - 999 * 999 * 999);
  count_vast_windows({1000, 1, 0, 7}, 3, false, 2 * 1000 * 1000 * 1000);
  count_vast_windows({1 << 28, 1 << 28, 0, 1}, 2, false, 1);
  count_vast_windows({1 << 21, 1, 0, 1}, 3, false, INT32_MAX);
  count_vast_windows({1 << 16, 1 << 16, 0, 1}, 4, true, INT32_MAX);
  for (auto [points, capacity] : {std::pair{1, 1}, {2, 9}, {2000, 77}, {2000, 5998}}) search(points, capacity);
  for (int i = 0; i < 300; ++i) plan_from_garbage();
}

}  // namespace sparsejax
