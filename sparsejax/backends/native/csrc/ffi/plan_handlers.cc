// XLA's entry points to the kernels that build plans.
#include <numeric>

#include "ffi/binding.h"
#include "plans/plans.h"

namespace sparsejax {
namespace {

SortedGrid grid_of(const Sample& sample, const Buffer& keys, const Buffer& box, int axes) {
  return {{sample.of<uint32_t>(keys, {2, last(keys)}), last(keys)}, sample.of<int32_t>(box, {2, 1 + axes})};
}

int checked_axes(int64_t axes) {
  require(axes >= 1 && axes <= kMostAxes, "a grid has one to four axes");
  return static_cast<int>(axes);
}

bool all_within(Integers numbers, int64_t least, int64_t greatest) {
  return std::all_of(numbers.begin(), numbers.end(), [&](int64_t each) { return each >= least && each <= greatest; });
}

int64_t checked_batch_size(int64_t batch_size) {
  require(batch_size >= 1 && batch_size <= INT32_MAX, "batch_size is out of range");
  return batch_size;
}

Window window_of(Integers geometry) {
  require(geometry.size() % 4 == 0, "a window has four numbers for each axis");
  require(all_within(geometry, 0, Window::kLimit), "the window is out of range");
  Window window{{}, checked_axes(geometry.size() / 4)};
  for (int i = 0; i < window.axes; ++i) {
    const Window::Axis axis{geometry[4 * i], geometry[4 * i + 1], geometry[4 * i + 2], geometry[4 * i + 3]};
    require(axis.size && axis.stride && axis.dilation && axis.dilation * (axis.size - 1) <= Window::kLimit,
            "the window is out of range");
    window.along[i] = axis;
  }
  return window;
}

void write_count(const Sample& sample, const Buffer& count, int64_t sites) {
  *sample.of<int32_t>(count, {}) = static_cast<int32_t>(std::min<int64_t>(sites, INT32_MAX));
}

ffi::Error sort_sites_handler(ffi::ThreadPool pool, Buffer coords, Buffer batch, Buffer mask, Output keys, Output box,
                              Output count, Output order, Output numbers, int64_t batch_size) {
  return for_each_sample(
      pool, {*keys, *box, *count, *order, *numbers}, 2, [&](const Sample& sample, const Workers& workers) {
        const int64_t size = last(mask);
        const int axes = checked_axes(last(coords));
        require(last(*keys) == size, "the sites need a key for each row");
        const Rows rows{sample.of<int32_t>(coords, {size, axes}), sample.of<int32_t>(batch, {size}),
                        sample.of<bool>(mask, {size}), size, axes};
        write_count(sample, *count,
                    sort_sites(rows, checked_batch_size(batch_size), grid_of(sample, *keys, *box, axes),
                               sample.of<int32_t>(*order, {size}), sample.of<int32_t>(*numbers, {size}), workers));
      });
}

ffi::Error reach_sites_handler(ffi::ThreadPool pool, Buffer in_keys, Buffer in_box, Output keys, Output box,
                               Output count, Output far_slot, Integers geometry, bool transposed, Integers out_shape,
                               int64_t batch_size) {
  return for_each_sample(pool, {*keys, *box, *count, *far_slot}, 2, [&](const Sample& sample, const Workers&) {
    const Reach reach{window_of(geometry), transposed, out_shape.begin()};
    const int axes = reach.window.axes;
    require(out_shape.size() == static_cast<size_t>(axes) && all_within(out_shape, 0, INT64_MAX),
            "out_shape needs an extent for each axis");
    write_count(sample, *count,
                reach_sites(grid_of(sample, in_keys, in_box, axes), reach, checked_batch_size(batch_size),
                            grid_of(sample, *keys, *box, axes), sample.of<int32_t>(*far_slot, {})));
  });
}

ffi::Error link_handler(ffi::ThreadPool pool, Buffer fine_keys, Buffer fine_box, Buffer coarse_keys, Buffer coarse_box,
                        Output fine, Output coarse, Output tap_starts, Integers geometry) {
  prefer_huge_pages(coarse->untyped_data(), coarse->size_bytes());
  return for_each_sample(pool, {*fine, *coarse, *tap_starts}, 1, [&](const Sample& sample, const Workers& workers) {
    const Window window = window_of(geometry);
    const int64_t capacity = last(*fine);
    require(window.taps() < INT32_MAX, "the window has too many taps");
    const Pairs pairs{sample.of<int32_t>(*fine, {capacity}), sample.of<int32_t>(*coarse, {capacity}),
                      sample.of<int32_t>(*tap_starts, {window.taps() + 1}), capacity};
    link(grid_of(sample, fine_keys, fine_box, window.axes), grid_of(sample, coarse_keys, coarse_box, window.axes),
         window, pairs, workers);
  });
}

ffi::Error find_neighbors_handler(ffi::ThreadPool pool, Buffer keys, Buffer points, Buffer rows, Buffer centres,
                                  Buffer columns, Buffer depths, Buffer rule, Output index, Output taps, Output splits,
                                  Integers kernel_size) {
  return for_each_sample(pool, {*index, *taps, *splits}, 1, [&](const Sample& sample, const Workers& workers) {
    const int axes = checked_axes(kernel_size.size());
    require(all_within(kernel_size, 1, INT32_MAX), "kernel_size is out of range");
    require(std::accumulate(kernel_size.begin(), kernel_size.end(), int64_t{1}, saturating_product) < INT32_MAX,
            "the window has too many taps");
    const int64_t size = last(rows), queries = last(*splits) - 1, capacity = last(*index);
    require(size > 0, "the search needs a point");
    const ffi::DataType real = points.element_type() == ffi::F64 ? ffi::F64 : ffi::F32;
    const Search search{{sample.of<uint32_t>(keys, {2, size}), size},
                        sample.of(points, real, {size, axes}),
                        sample.of<int32_t>(rows, {size}),
                        sample.of(centres, real, {queries, axes}),
                        sample.of<uint32_t>(columns, {queries, 1 << (axes - 1)}),
                        sample.of<uint32_t>(depths, {queries, 2}),
                        sample.of(rule, real, {3, axes}),
                        kernel_size.begin(),
                        queries,
                        axes,
                        real == ffi::F64};
    const Neighbors out{sample.of<int32_t>(*index, {capacity}), sample.of<int32_t>(*taps, {capacity}),
                        sample.of<int32_t>(*splits, {queries + 1}), capacity};
    find_neighbors(search, out, workers);
  });
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::giving, sparsejax::Integers, sparsejax::taking;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_sort_sites, sparsejax::sort_sites_handler,
                              giving<5>(taking<3>()).Attr<int64_t>("batch_size"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_reach_sites, sparsejax::reach_sites_handler,
                              giving<4>(taking<2>())
                                  .Attr<Integers>("window")
                                  .Attr<bool>("transposed")
                                  .Attr<Integers>("out_shape")
                                  .Attr<int64_t>("batch_size"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_link, sparsejax::link_handler, giving<3>(taking<4>()).Attr<Integers>("window"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_find_neighbors, sparsejax::find_neighbors_handler,
                              giving<3>(taking<7>()).Attr<Integers>("kernel_size"));

#pragma GCC visibility pop
