// XLA's entry points to the passes of a norm. native/_calls.py lists their operands.
#include "ffi/binding.h"
#include "isa/builds.h"

namespace sparsejax {
namespace {

// One sample of a call, with checked views of its buffers.
class RowCall {
 public:
  // `sums` is any array that has a row for each of the grid's samples.
  RowCall(const Sample& sample, const Buffer& fault, const Buffer& mask, const Buffer& batch, const Buffer& features,
          const Buffer& sums)
      : sample_(sample), stored_(features.element_type()) {
    const Integers shape = sums.dimensions();
    require(shape.size() >= 2 && !is_absent(sums) && !is_absent(features), "a size is zero");
    problem = {static_cast<const uint8_t*>(sample.of(mask, ffi::PRED, {last(mask)})),
               is_absent(batch) ? nullptr : sample.of<int32_t>(batch, {last(mask)}),
               last(mask),
               last(features),
               shape[shape.size() - 2],
               dtype_of(features),
               *sample.of<int32_t>(fault, {3}) != 0};
  }

  RowProblem problem;

  void* rows(const Buffer& buffer) const { return sample_.of(buffer, stored_, {problem.capacity, problem.channels}); }
  void* any_rows(const Buffer& buffer) const { return is_absent(buffer) ? nullptr : rows(buffer); }

  void* sums(const Buffer& buffer) const {
    return sample_.of(buffer, stored_ == ffi::F64 ? ffi::F64 : ffi::F32, {problem.samples, problem.channels});
  }

 private:
  const Sample& sample_;
  const ffi::DataType stored_;
};

// Runs `run(call, affine, workers)` on each sample. The operands are a fault, a mask, a batch, and an `Affine`.
template <class Run>
ffi::Error with_affine(ffi::ThreadPool pool, Operands operands, std::initializer_list<Buffer> results,
                       int64_t activation, Run run) {
  return for_each_sample(pool, results, 2, [&](const Sample& sample, const Workers& workers) {
    auto part = [&](size_t i) { return operand(operands, i); };
    const RowCall call(sample, part(0), part(1), part(2), part(3), part(4));
    const Affine affine{call.rows(part(3)),     call.sums(part(4)),     call.sums(part(5)),       call.sums(part(6)),
                        call.any_rows(part(7)), call.any_rows(part(8)), activation_of(activation)};
    run(call, affine, workers);
  });
}

ffi::Error moments_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer batch, Buffer features,
                           Output centre, Output drift, Output var, Output count, std::string_view isa) {
  return for_each_sample(pool, {*centre, *drift, *var, *count}, 2, [&](const Sample& sample, const Workers& workers) {
    const RowCall call(sample, fault, mask, batch, features, *centre);
    kernels_for(isa).moments(call.problem, call.rows(features),
                             {call.sums(*centre), call.sums(*drift), call.sums(*var), call.sums(*count)}, workers);
  });
}

ffi::Error normalise_handler(ffi::ThreadPool pool, Operands rest, Output out, std::string_view isa,
                             int64_t activation) {
  return with_affine(pool, rest, {*out}, activation, [&](auto& call, auto& affine, auto& workers) {
    kernels_for(isa).normalise(call.problem, affine, call.rows(*out), workers);
  });
}

ffi::Error affine_slopes_handler(ffi::ThreadPool pool, Buffer cotangent, Operands rest, Output for_shift,
                                 Output for_scale, std::string_view isa, int64_t activation) {
  return with_affine(pool, rest, {*for_shift, *for_scale}, activation, [&](auto& call, auto& affine, auto& workers) {
    kernels_for(isa).affine_slopes(call.problem, affine, call.rows(cotangent), call.sums(*for_shift),
                                   call.sums(*for_scale), workers);
  });
}

ffi::Error row_slopes_handler(ffi::ThreadPool pool, Buffer cotangent, Buffer offsets, Buffer gains, Operands rest,
                              Output for_features, Output for_residual, std::string_view isa, int64_t activation) {
  const auto run = [&](auto& call, auto& affine, auto& workers) {
    kernels_for(isa).row_slopes(call.problem, affine, call.rows(cotangent), call.sums(offsets), call.sums(gains),
                                call.rows(*for_features), call.any_rows(*for_residual), workers);
  };
  return with_affine(pool, rest, {*for_features, *for_residual}, activation, run);
}

template <int kOperands, int kResults>
auto on_affine() {
  return with_isa<kOperands, kResults>().template Attr<int64_t>("activation");
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::on_affine;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_moments, sparsejax::moments_handler,
                              sparsejax::giving<4>(sparsejax::taking<4>()).Attr<std::string_view>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_normalise, sparsejax::normalise_handler, (on_affine<0, 1>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_affine_slopes, sparsejax::affine_slopes_handler, (on_affine<1, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_row_slopes, sparsejax::row_slopes_handler, (on_affine<3, 2>()));

#pragma GCC visibility pop
