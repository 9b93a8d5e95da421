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

  void* sums(const Buffer& buffer) const { return sample_.of(buffer, wide(), {problem.samples, problem.channels}); }
  void* any_vector(const Buffer& buffer) const {
    return is_absent(buffer) ? nullptr : sample_.of(buffer, wide(), {problem.channels});
  }

 private:
  ffi::DataType wide() const { return stored_ == ffi::F64 ? ffi::F64 : ffi::F32; }

  const Sample& sample_;
  const ffi::DataType stored_;
};

// Runs `run(call, affine, workers)` on each sample. The operands are a fault, a mask, a batch, and an `Affine`.
template <class Run>
ffi::Error with_affine(ffi::ThreadPool pool, Operands operands, std::initializer_list<Buffer> results,
                       int64_t activation, double epsilon, Run run) {
  return for_each_sample(pool, results, 2, [&](const Sample& sample, const Workers& workers) {
    auto part = [&](size_t i) { return operand(operands, i); };
    const RowCall call(sample, part(0), part(1), part(2), part(3), part(4));
    const Statistics statistics{call.sums(part(4)), call.sums(part(5)), call.sums(part(6)), call.sums(part(7))};
    const Affine affine{call.rows(part(3)),        statistics,
                        call.any_vector(part(8)),  call.any_vector(part(9)),
                        call.any_rows(part(10)),   call.any_rows(part(11)),
                        activation_of(activation), epsilon};
    run(call, affine, workers);
  });
}

ffi::Error moments_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer batch, Buffer features,
                           Output centre, Output drift, Output var, Output size, std::string_view isa) {
  return for_each_sample(pool, {*centre, *drift, *var, *size}, 2, [&](const Sample& sample, const Workers& workers) {
    const RowCall call(sample, fault, mask, batch, features, *centre);
    kernels_for(isa).moments(call.problem, call.rows(features),
                             {call.sums(*centre), call.sums(*drift), call.sums(*var), call.sums(*size)}, workers);
  });
}

template <class T>
void follow_statistics(const Sample& sample, Operands operands, const Buffer& mean, const Buffer& var,
                       double momentum) {
  const int64_t channels = last(mean);
  const ffi::DataType dtype = std::is_same_v<T, double> ? ffi::F64 : ffi::F32;
  auto vector = [&](const Buffer& buffer) { return static_cast<T*>(sample.of(buffer, dtype, {channels})); };
  auto row = [&](size_t i) { return static_cast<T*>(sample.of(operand(operands, i), dtype, {1, channels})); };
  const T *old_mean = vector(operand(operands, 0)), *old_var = vector(operand(operands, 1));
  const T *centre = row(2), *drift = row(3), *biased = row(4), *size = row(5);
  T *new_mean = vector(mean), *new_var = vector(var);
  const bool finite = std::all_of(biased, biased + channels, [](T value) { return std::isfinite(value); });
  auto moved = [&](T old, T now) { return static_cast<T>(momentum * old + (1 - momentum) * now); };
  for (int64_t i = 0; i < channels; ++i) {
    const bool usable = finite && size[i] >= 2;
    new_mean[i] = usable ? moved(old_mean[i], centre[i] + drift[i]) : old_mean[i];
    new_var[i] = usable ? moved(old_var[i], biased[i] * (1 + 1 / (size[i] - 1))) : old_var[i];
  }
}

// The operands are the running mean and variance, and the `Statistics`.
ffi::Error follow_statistics_handler(ffi::ThreadPool pool, Operands operands, Output mean, Output var,
                                     double momentum) {
  return for_each_sample(pool, {*mean, *var}, 1, [&](const Sample& sample, const Workers&) {
    const auto run = mean->element_type() == ffi::F64 ? follow_statistics<double> : follow_statistics<float>;
    run(sample, operands, *mean, *var, momentum);
  });
}

// The first operand is only there to be waited for.
ffi::Error normalise_handler(ffi::ThreadPool pool, Buffer, Operands rest, Output out, std::string_view isa,
                             int64_t activation, double epsilon) {
  return with_affine(pool, rest, {*out}, activation, epsilon, [&](auto& call, auto& affine, auto& workers) {
    kernels_for(isa).normalise(call.problem, affine, call.rows(*out), workers);
  });
}

ffi::Error affine_slopes_handler(ffi::ThreadPool pool, Buffer cotangent, Operands rest, Output for_bias,
                                 Output for_scale, std::string_view isa, int64_t activation, double epsilon) {
  return with_affine(pool, rest, {*for_bias, *for_scale}, activation, epsilon,
                     [&](auto& call, auto& affine, auto& workers) {
                       kernels_for(isa).affine_slopes(call.problem, affine, call.rows(cotangent), call.sums(*for_bias),
                                                      call.sums(*for_scale), workers);
                     });
}

ffi::Error row_slopes_handler(ffi::ThreadPool pool, Buffer cotangent, Buffer of_mean, Buffer of_spread, Operands rest,
                              Output for_features, Output for_residual, std::string_view isa, int64_t activation,
                              double epsilon) {
  const auto run = [&](auto& call, auto& affine, auto& workers) {
    kernels_for(isa).row_slopes(call.problem, affine, call.rows(cotangent), call.sums(of_mean), call.sums(of_spread),
                                call.rows(*for_features), call.any_rows(*for_residual), workers);
  };
  return with_affine(pool, rest, {*for_features, *for_residual}, activation, epsilon, run);
}

template <int kOperands, int kResults>
auto on_affine() {
  return with_isa<kOperands, kResults>().template Attr<int64_t>("activation").template Attr<double>("epsilon");
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::on_affine;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_moments, sparsejax::moments_handler,
                              sparsejax::giving<4>(sparsejax::taking<4>()).Attr<std::string_view>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_follow_statistics, sparsejax::follow_statistics_handler,
                              sparsejax::giving<2>(sparsejax::taking<0>().RemainingArgs()).Attr<double>("momentum"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_normalise, sparsejax::normalise_handler, (on_affine<1, 1>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_affine_slopes, sparsejax::affine_slopes_handler, (on_affine<1, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_row_slopes, sparsejax::row_slopes_handler, (on_affine<3, 2>()));

#pragma GCC visibility pop
