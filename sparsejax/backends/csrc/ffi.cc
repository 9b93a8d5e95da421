// XLA's entry points. Every operand has the leading axes that vmap added, of size 1 where it is shared.
#include <stdexcept>

#include "isa.h"
#include "plans.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace sparsejax {
namespace {

using Buffer = ffi::AnyBuffer;
using Integers = ffi::Span<const int64_t>;
using Output = ffi::Result<ffi::AnyBuffer>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int64_t last(const Buffer& buffer) {
  auto shape = buffer.dimensions();
  return shape.back();
}

// One position along the leading axes of a result whose own axes are the last `rank`.
struct Sample {
  Integers result_shape;
  int64_t leading, index;

  // This sample's part of a buffer, which must have the given shape.
  template <class T = void>
  T* of(const Buffer& buffer, std::initializer_list<int64_t> shape) const {
    auto actual = buffer.dimensions();
    require(actual.size() == leading + shape.size() && std::equal(shape.begin(), shape.end(), actual.begin() + leading),
            "the plan's arrays do not fit together");
    int64_t stride = ffi::ByteWidth(buffer.element_type()), offset = 0;
    if constexpr (!std::is_void_v<T>) require(stride == sizeof(T), "the plan's arrays have the wrong dtype");
    for (int64_t size : shape) stride *= size;
    for (int64_t axis = leading - 1, rest = index; axis >= 0; rest /= result_shape[axis], stride *= actual[axis--]) {
      if (actual[axis] > 1) offset += rest % result_shape[axis] * stride;
    }
    return reinterpret_cast<T*>(static_cast<char*>(buffer.untyped_data()) + offset);
  }
};

template <class Run>
ffi::Error for_each_sample(ffi::ThreadPool pool, const Buffer& result, int64_t rank, Run run) {
  try {
    Workers workers(pool.num_threads(), [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
    prefer_huge_pages(result.untyped_data(), result.size_bytes());
    Sample sample{result.dimensions(), static_cast<int64_t>(result.dimensions().size()) - rank, 0};
    int64_t samples = 1;
    for (int64_t axis = 0; axis < sample.leading; ++axis) samples *= sample.result_shape[axis];
    for (; sample.index < samples; ++sample.index) run(sample, workers);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "sparsejax: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("sparsejax: ") + error.what());
  }
}

Dtype dtype_of(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Dtype::kFloat32;
    case ffi::F64: return Dtype::kFloat64;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F16: return Dtype::kFloat16;
    case ffi::S8: return Dtype::kInt8;
    default: throw std::invalid_argument("features must be float32, float64, bfloat16, float16 or int8");
  }
}

// The edges are the last operands: both ends' slots and rows, the active targets, the counts, and perhaps the
// starts and then the weights.
Problem problem_of(const Sample& sample, ffi::RemainingArgs edges, const Buffer& features, int64_t outputs,
                   int64_t groups) {
  require(edges.size() >= 6 && edges.size() <= 8, "the edges are six to eight arrays");
  auto get = [&](int i) { return *edges.get<Buffer>(i); };
  const auto shape = get(0).dimensions();
  require(shape.size() >= 2 && shape[shape.size() - 2] > 0, "the plan's arrays do not fit together");
  const int64_t taps = last(get(5)), lines = edges.size() > 6 ? shape[shape.size() - 2] : taps, pairs = shape.back();
  auto side = [&](const Buffer& slots, const Buffer& rows) {
    return Side{sample.of<int32_t>(slots, {lines, pairs}), sample.of<int32_t>(rows, {last(rows)}), last(rows)};
  };
  return {side(get(0), get(1)),
          side(get(2), get(3)),
          sample.of<int32_t>(get(5), {taps}),
          taps,
          pairs,
          std::clamp<int64_t>(*sample.of<int32_t>(get(4), {}), 0, last(get(3))),
          groups,
          last(features) / groups,
          outputs / groups,
          dtype_of(features),
          lines,
          edges.size() > 6 ? sample.of<int32_t>(get(6), {taps}) : nullptr,
          edges.size() > 7 ? sample.of(get(7), {lines, pairs}) : nullptr};
}

template <class T = void>
T* source_rows(const Sample& sample, const Problem& p, const Buffer& buffer) {
  return sample.of<T>(buffer, {p.source.capacity, p.inputs()});
}

template <class T = void>
T* target_rows(const Sample& sample, const Problem& p, const Buffer& buffer) {
  return sample.of<T>(buffer, {p.target.capacity, p.outputs()});
}

template <class T = void>
T* tap_matrices(const Sample& sample, const Problem& p, const Buffer& buffer) {
  return sample.of<T>(buffer, {p.taps, p.group_inputs, p.outputs()});
}

ffi::Error conv_handler(ffi::ThreadPool pool, Buffer features, Buffer kernel, Buffer bias, ffi::RemainingArgs edges,
                        Output out, int64_t groups, int64_t isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(kernel), groups);
    kernels_for(isa).conv(p, source_rows(sample, p, features), tap_matrices(sample, p, kernel),
                          sample.of(bias, {p.outputs()}), target_rows(sample, p, *out), workers);
  });
}

ffi::Error kernel_grad_handler(ffi::ThreadPool pool, Buffer features, Buffer cotangent, ffi::RemainingArgs edges,
                               Output out, int64_t groups, int64_t isa) {
  return for_each_sample(pool, *out, 3, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(cotangent), groups);
    kernels_for(isa).kernel_grad(p, source_rows(sample, p, features), target_rows(sample, p, cotangent),
                                 tap_matrices(sample, p, *out), workers);
  });
}

ffi::Error edge_dots_handler(ffi::ThreadPool pool, Buffer features, Buffer kernel, Buffer cotangent,
                             ffi::RemainingArgs edges, Output out, int64_t groups, int64_t isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(kernel), groups);
    kernels_for(isa).edge_dots(p, source_rows(sample, p, features), tap_matrices(sample, p, kernel),
                               target_rows(sample, p, cotangent), sample.of(*out, {p.lines, p.pair_capacity}), workers);
  });
}

// A result with no rows for the winners means that they are not wanted.
ffi::Error max_pool_handler(ffi::ThreadPool pool, Buffer features, Buffer gain, ffi::RemainingArgs edges, Output out,
                            Output winners, int64_t groups, int64_t isa) {
  prefer_huge_pages(winners->untyped_data(), winners->size_bytes());
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(features), groups);
    kernels_for(isa).max_pool(p, source_rows(sample, p, features), *sample.of<float>(gain, {}),
                              target_rows(sample, p, *out),
                              winners->element_count() ? target_rows<int32_t>(sample, p, *winners) : nullptr, workers);
  });
}

ffi::Error unpool_handler(ffi::ThreadPool pool, Buffer values, Buffer winners, Buffer gain, ffi::RemainingArgs edges,
                          Output out, int64_t groups, int64_t isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, values, last(values), groups);
    kernels_for(isa).unpool(p, source_rows(sample, p, values), source_rows<int32_t>(sample, p, winners),
                            *sample.of<float>(gain, {}), target_rows(sample, p, *out), workers);
  });
}

ffi::Error integer_conv_handler(ffi::ThreadPool pool, Buffer codes, Buffer kernel, Buffer bias, Buffer factors,
                                ffi::RemainingArgs edges, Output out, int64_t groups, int64_t isa, int64_t finish) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, codes, last(kernel), groups);
    const Requantize requantize{sample.of<int32_t>(bias, {p.outputs()}), sample.of<float>(factors, {2, p.outputs()}),
                                static_cast<Finish>(finish)};
    const IntegerKernel vnni = vnni_kernel_for(isa);
    (vnni ? vnni : kernels_for(isa).integer_conv)(p, source_rows<int8_t>(sample, p, codes),
                                                  tap_matrices<int8_t>(sample, p, kernel), requantize,
                                                  target_rows(sample, p, *out), workers);
  });
}

SortedGrid grid_of(const Sample& sample, const Buffer& keys, const Buffer& box, int axes) {
  return {{sample.of<uint32_t>(keys, {2, last(keys)}), last(keys)}, sample.of<int32_t>(box, {2, 1 + axes})};
}

int checked_axes(int64_t axes) {
  require(axes >= 1 && axes <= kMostAxes, "a grid has one to four axes");
  return static_cast<int>(axes);
}

Window window_of(Integers geometry) {
  Window window{{}, checked_axes(geometry.size() / 4)};
  for (int i = 0; i < window.axes; ++i) {
    window.along[i] = {geometry[4 * i], geometry[4 * i + 1], geometry[4 * i + 2], geometry[4 * i + 3]};
  }
  return window;
}

void write_count(const Sample& sample, const Buffer& count, int64_t sites) {
  *sample.of<int32_t>(count, {}) = static_cast<int32_t>(std::min<int64_t>(sites, INT32_MAX));
}

ffi::Error sort_sites_handler(ffi::ThreadPool pool, Buffer coords, Buffer batch, Buffer mask, Output keys, Output box,
                              Output count, Output order, Output numbers, int64_t batch_size) {
  return for_each_sample(pool, *keys, 2, [&](const Sample& sample, const Workers& workers) {
    const int64_t size = last(mask);
    const int axes = checked_axes(last(coords));
    const Rows rows{sample.of<int32_t>(coords, {size, axes}), sample.of<int32_t>(batch, {size}),
                    sample.of<bool>(mask, {size}), size, axes};
    write_count(sample, *count,
                sort_sites(rows, batch_size, grid_of(sample, *keys, *box, axes), sample.of<int32_t>(*order, {size}),
                           sample.of<int32_t>(*numbers, {size}), workers));
  });
}

ffi::Error reach_sites_handler(ffi::ThreadPool pool, Buffer in_keys, Buffer in_box, Output keys, Output box,
                               Output count, Output far_slot, Integers geometry, bool transposed, Integers out_shape,
                               int64_t batch_size) {
  return for_each_sample(pool, *keys, 2, [&](const Sample& sample, const Workers& workers) {
    const Reach reach{window_of(geometry), transposed, out_shape.begin()};
    const int axes = reach.window.axes;
    write_count(sample, *count,
                reach_sites(grid_of(sample, in_keys, in_box, axes), reach, batch_size,
                            grid_of(sample, *keys, *box, axes), sample.of<int32_t>(*far_slot, {}), workers));
  });
}

ffi::Error link_handler(ffi::ThreadPool pool, Buffer fine_keys, Buffer fine_box, Buffer coarse_keys, Buffer coarse_box,
                        Output fine, Output coarse, Output counts, Integers geometry) {
  prefer_huge_pages(coarse->untyped_data(), coarse->size_bytes());
  return for_each_sample(pool, *fine, 2, [&](const Sample& sample, const Workers& workers) {
    const Window window = window_of(geometry);
    int64_t taps = 1;
    for (int i = 0; i < window.axes; ++i) taps *= window.along[i].size;
    const int64_t capacity = last(*fine);
    const Pairs pairs{sample.of<int32_t>(*fine, {taps, capacity}), sample.of<int32_t>(*coarse, {taps, capacity}),
                      sample.of<int32_t>(*counts, {taps}), capacity};
    link(grid_of(sample, fine_keys, fine_box, window.axes), grid_of(sample, coarse_keys, coarse_box, window.axes),
         window, pairs, workers);
  });
}

ffi::Error find_neighbors_handler(ffi::ThreadPool pool, Buffer keys, Buffer points, Buffer rows, Buffer centres,
                                  Buffer lines, Buffer depths, Buffer rule, Output index, Output taps, Output splits,
                                  Integers kernel_size) {
  return for_each_sample(pool, *index, 1, [&](const Sample& sample, const Workers& workers) {
    const int axes = checked_axes(kernel_size.size());
    const int64_t size = last(rows), queries = last(*splits) - 1, capacity = last(*index);
    require(size > 0, "the search needs a point");
    const Search search{{sample.of<uint32_t>(keys, {2, size}), size},
                        sample.of(points, {size, axes}),
                        sample.of<int32_t>(rows, {size}),
                        sample.of(centres, {queries, axes}),
                        sample.of<uint32_t>(lines, {queries, 1 << (axes - 1)}),
                        sample.of<uint32_t>(depths, {queries, 2}),
                        sample.of(rule, {3, axes}),
                        kernel_size.begin(),
                        queries,
                        axes,
                        dtype_of(points) == Dtype::kFloat64};
    const Neighbors out{sample.of<int32_t>(*index, {capacity}), sample.of<int32_t>(*taps, {capacity}),
                        sample.of<int32_t>(*splits, {queries + 1}), capacity};
    find_neighbors(search, out, workers);
  });
}

// A binding of the thread pool and that many operands.
template <int kOperands>
auto taking() {
  if constexpr (kOperands == 0) {
    return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>();
  } else {
    return taking<kOperands - 1>().template Arg<Buffer>();
  }
}

template <int kResults, class Binding>
auto giving(Binding&& binding) {
  if constexpr (kResults == 1) {
    return std::move(binding).template Ret<Buffer>();
  } else {
    return giving<kResults - 1>(std::move(binding).template Ret<Buffer>());
  }
}

template <int kOperands, int kResults = 1>
auto on_edges() {
  return giving<kResults>(taking<kOperands>().RemainingArgs())
      .template Attr<int64_t>("groups")
      .template Attr<int64_t>("isa");
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::giving, sparsejax::Integers, sparsejax::on_edges, sparsejax::taking;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_conv, sparsejax::conv_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_kernel_grad, sparsejax::kernel_grad_handler, on_edges<2>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_edge_dots, sparsejax::edge_dots_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_max_pool, sparsejax::max_pool_handler, (on_edges<2, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_unpool, sparsejax::unpool_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_integer_conv, sparsejax::integer_conv_handler,
                              on_edges<4>().Attr<int64_t>("finish"));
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

extern "C" int sparsejax_has_vnni() { return sparsejax::vnni_kernel_for(sparsejax::best_isa()) != nullptr; }
extern "C" int sparsejax_best_isa() { return sparsejax::best_isa(); }
extern "C" const char* sparsejax_jaxlib_version() { return SPARSEJAX_JAXLIB_VERSION; }

#pragma GCC visibility pop
