// The plan builders on mangled grids and extreme windows, within what ffi/plan_handlers.cc lets through.
#include "fuzz.h"

namespace sparsejax {
namespace {

constexpr int64_t kMostExtent = Window::kLimit;

Grid any_grid(Choices& choose, int axes, int64_t batch_size, int threads) {
  const int64_t size = choose.any(1, 24);
  Integers coords(size * axes), batch(size);
  const std::unique_ptr<bool[]> mask(new bool[size]);
  for (int64_t row = 0; row < size; ++row) {
    mask[row] = choose.any(0, 7) < 7;
    batch[row] = choose.extreme(INT32_MIN, INT32_MAX);
    for (int axis = 0; axis < axes; ++axis) coords[row * axes + axis] = choose.extreme(INT32_MIN, INT32_MAX);
  }
  Grid grid(size, axes);
  expect_all_written(threads, "sort_sites", [&](Results& out, const Workers& workers) {
    const SortedGrid sorted{{out.add<uint32_t>(2 * size), size}, out.add<int32_t>(2 + 2 * axes)};
    sort_sites({coords.data(), batch.data(), mask.get(), size, axes}, batch_size, sorted, out.add<int32_t>(size),
               out.add<int32_t>(size), workers);
    std::copy_n(sorted.keys.words, grid.words.size(), grid.words.data());
    std::copy_n(sorted.box, grid.box.size(), grid.box.data());
  });
  choose.mangle(grid.words);
  choose.mangle(grid.box);
  return grid;
}

Window any_window(Choices& choose, int axes, int64_t most_taps) {
  Window window{{}, axes};
  for (int i = 0; i < axes; ++i) {
    Window::Axis& axis = window.along[i];
    axis.size = choose.extreme(1, std::min(most_taps, kMostExtent));
    axis.stride = choose.extreme(1, kMostExtent);
    axis.dilation = choose.extreme(1, kMostExtent / std::max<int64_t>(axis.size - 1, 1));
    axis.padding = choose.flag() ? choose.extreme(-kMostExtent, kMostExtent) : axis.dilation * (axis.size - 1) / 2;
    if (most_taps < INT64_MAX) most_taps /= axis.size;
  }
  return window;
}

void fuzz_reach(Choices& choose, int axes, int threads) {
  const Window window = any_window(choose, axes, INT64_MAX);
  std::vector<int64_t> shape(axes);
  for (int64_t& extent : shape) extent = choose.flag() ? choose.extreme(0, INT32_MAX) : 0;
  const Reach reach{window, choose.flag(), shape.data()};
  const int64_t capacity = choose.extreme(0, 300), batch_size = choose.extreme(1, INT32_MAX);
  Grid grid = any_grid(choose, axes, batch_size, threads);
  expect_all_written(1, "reach_sites", [&](Results& out, const Workers&) {
    const SortedGrid reached{{out.add<uint32_t>(2 * capacity), capacity}, out.add<int32_t>(2 + 2 * axes)};
    const int64_t count = reach_sites(grid.sorted(), reach, batch_size, reached, out.add<int32_t>(1));
    expect(count >= 0, "the count of sites");
    *out.add<int64_t>(1) = count;
  });
}

void fuzz_link(Choices& choose, int axes, int threads) {
  const Window window = any_window(choose, axes, choose.any(0, 255) < 255 ? 1 << 9 : 1 << 15);
  const int64_t capacity = choose.extreme(0, 999), batch_size = choose.extreme(1, INT32_MAX), taps = window.taps();
  const bool same = choose.flag();
  Grid fine = any_grid(choose, axes, batch_size, threads), coarse = any_grid(choose, axes, batch_size, threads);
  expect_all_written(threads, "link", [&](Results& out, const Workers& workers) {
    const Pairs pairs{out.add<int32_t>(capacity), out.add<int32_t>(capacity), out.add<int32_t>(taps + 1), capacity};
    link(fine.sorted(), (same ? fine : coarse).sorted(), window, pairs, workers);
    const int32_t* starts = pairs.tap_starts;
    expect(!starts[0] && std::is_sorted(starts, starts + taps + 1) && starts[taps] <= capacity, "the taps' starts");
  });
}

template <class T>
void fuzz_neighbors(Choices& choose, int axes, int threads) {
  const int64_t size = choose.any(1, 12), queries = choose.any(0, 5), capacity = choose.extreme(0, 99);
  std::vector<int64_t> kernel_size(axes);
  int64_t taps = 1;
  for (int64_t& along : kernel_size) taps *= along = choose.extreme(1, (INT32_MAX - 1) / taps);
  auto reals = [&](int64_t count) {
    const T odd[] = {NAN, INFINITY, -INFINITY, 3e38, -3e38, 1e-40, 0.5};
    std::vector<T> values(count);
    for (T& value : values) value = choose.any(0, 3) < 3 ? choose.extreme(INT32_MIN, INT32_MAX) : odd[choose.any(0, 6)];
    return values;
  };
  auto words = [&](int64_t count) {
    std::vector<uint32_t> values(count);
    for (uint32_t& value : values) value = choose.extreme(0, UINT32_MAX);
    return values;
  };
  auto rule = reals(3 * axes), centres = reals(queries * axes), points = reals(size * axes);
  auto columns = words(queries << (axes - 1)), depths = words(2 * queries), keys = words(2 * size);
  Integers rows(size);
  choose.mangle(rows);
  const Search search{{keys.data(), size},
                      points.data(),
                      rows.data(),
                      centres.data(),
                      columns.data(),
                      depths.data(),
                      rule.data(),
                      kernel_size.data(),
                      queries,
                      axes,
                      sizeof(T) == sizeof(double)};
  expect_all_written(threads, "find_neighbors", [&](Results& out, const Workers& workers) {
    const Neighbors found{out.add<int32_t>(capacity), out.add<int32_t>(capacity), out.add<int32_t>(queries + 1),
                          capacity};
    find_neighbors(search, found, workers);
    for (int64_t i = 0; i < capacity; ++i) expect(found.taps[i] >= 0 && found.taps[i] < taps, "a neighbour's tap");
  });
}

}  // namespace

void fuzz_plans(Choices& choose) {
  const int builder = choose.any(0, 5), axes = choose.any(1, kMostAxes), threads = choose.any(0, 15) < 15 ? 1 : 3;
  if (builder < 2) return fuzz_reach(choose, axes, threads);
  if (builder < 4) return fuzz_link(choose, axes, threads);
  builder == 4 ? fuzz_neighbors<float>(choose, axes, threads) : fuzz_neighbors<double>(choose, axes, threads);
}

}  // namespace sparsejax
