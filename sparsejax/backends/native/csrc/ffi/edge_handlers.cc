// XLA's entry points to the kernels that run on edges.
#include "ffi/binding.h"
#include "isa/builds.h"

namespace sparsejax {
namespace {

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
                        Output out, int64_t groups, std::string_view isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(kernel), groups);
    kernels_for(isa).conv(p, source_rows(sample, p, features), tap_matrices(sample, p, kernel),
                          sample.of(bias, {p.outputs()}), target_rows(sample, p, *out), workers);
  });
}

ffi::Error kernel_grad_handler(ffi::ThreadPool pool, Buffer features, Buffer cotangent, ffi::RemainingArgs edges,
                               Output out, int64_t groups, std::string_view isa) {
  return for_each_sample(pool, *out, 3, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(cotangent), groups);
    kernels_for(isa).kernel_grad(p, source_rows(sample, p, features), target_rows(sample, p, cotangent),
                                 tap_matrices(sample, p, *out), workers);
  });
}

ffi::Error edge_dots_handler(ffi::ThreadPool pool, Buffer features, Buffer kernel, Buffer cotangent,
                             ffi::RemainingArgs edges, Output out, int64_t groups, std::string_view isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(kernel), groups);
    kernels_for(isa).edge_dots(p, source_rows(sample, p, features), tap_matrices(sample, p, kernel),
                               target_rows(sample, p, cotangent), sample.of(*out, {p.lines, p.pair_capacity}), workers);
  });
}

// A result with no rows for the winners means that they are not wanted.
ffi::Error max_pool_handler(ffi::ThreadPool pool, Buffer features, Buffer gain, ffi::RemainingArgs edges, Output out,
                            Output winners, int64_t groups, std::string_view isa) {
  prefer_huge_pages(winners->untyped_data(), winners->size_bytes());
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, features, last(features), groups);
    kernels_for(isa).max_pool(p, source_rows(sample, p, features), *sample.of<float>(gain, {}),
                              target_rows(sample, p, *out),
                              winners->element_count() ? target_rows<int32_t>(sample, p, *winners) : nullptr, workers);
  });
}

ffi::Error unpool_handler(ffi::ThreadPool pool, Buffer values, Buffer winners, Buffer gain, ffi::RemainingArgs edges,
                          Output out, int64_t groups, std::string_view isa) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, values, last(values), groups);
    kernels_for(isa).unpool(p, source_rows(sample, p, values), source_rows<int32_t>(sample, p, winners),
                            *sample.of<float>(gain, {}), target_rows(sample, p, *out), workers);
  });
}

ffi::Error integer_conv_handler(ffi::ThreadPool pool, Buffer codes, Buffer kernel, Buffer bias, Buffer factors,
                                ffi::RemainingArgs edges, Output out, int64_t groups, std::string_view isa,
                                int64_t finish) {
  return for_each_sample(pool, *out, 2, [&](const Sample& sample, const Workers& workers) {
    const Problem p = problem_of(sample, edges, codes, last(kernel), groups);
    const Requantize requantize{sample.of<int32_t>(bias, {p.outputs()}), sample.of<float>(factors, {2, p.outputs()}),
                                static_cast<Finish>(finish)};
    kernels_for(isa).integer_conv(p, source_rows<int8_t>(sample, p, codes), tap_matrices<int8_t>(sample, p, kernel),
                                  requantize, target_rows(sample, p, *out), workers);
  });
}

template <int kOperands, int kResults = 1>
auto on_edges() {
  return giving<kResults>(taking<kOperands>().RemainingArgs())
      .template Attr<int64_t>("groups")
      .template Attr<std::string_view>("isa");
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::on_edges;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_conv, sparsejax::conv_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_kernel_grad, sparsejax::kernel_grad_handler, on_edges<2>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_edge_dots, sparsejax::edge_dots_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_max_pool, sparsejax::max_pool_handler, (on_edges<2, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_unpool, sparsejax::unpool_handler, on_edges<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_integer_conv, sparsejax::integer_conv_handler,
                              on_edges<4>().Attr<int64_t>("finish"));

#pragma GCC visibility pop
