// XLA's entry points to the layers that treat each row alone. native/_row_calls.py lists their operands.
#include "ffi/binding.h"
#include "isa/builds.h"
#include "kernels/row_edges.h"

namespace sparsejax {
namespace {

// One sample of a call, with checked views of its buffers.
class MaskedCall {
 public:
  MaskedCall(const Sample& sample, const Buffer& fault, const Buffer& mask, const Buffer& features)
      : problem{static_cast<const uint8_t*>(sample.of(mask, ffi::PRED, {last(mask)})),
                nullptr,
                last(mask),
                last(features),
                1,
                dtype_of(features),
                *sample.of<int32_t>(fault, {3}) != 0},
        sample_(sample),
        stored_(features.element_type()) {
    require(problem.capacity > 0 && problem.channels > 0, "a size is zero");
    require(stored_ != ffi::F64 && stored_ != ffi::S8, "features must be float32, bfloat16 or float16");
  }

  const RowProblem problem;

  void* matrix(const Buffer& buffer, int64_t rows, int64_t columns) const {
    require(rows > 0 && columns > 0, "a size is zero");
    return sample_.of(buffer, stored_, {rows, columns});
  }
  void* rows(const Buffer& buffer, int64_t channels) const { return matrix(buffer, problem.capacity, channels); }
  void* rows(const Buffer& buffer) const { return rows(buffer, problem.channels); }
  void* any_rows(const Buffer& buffer, int64_t channels) const {
    return is_absent(buffer) ? nullptr : rows(buffer, channels);
  }

  float* vector(const Buffer& buffer, int64_t channels) const {
    return static_cast<float*>(sample_.of(buffer, ffi::F32, {channels}));
  }

  RowEdges edges() const { return {problem.mask, static_cast<int32_t>(problem.capacity)}; }

 private:
  const Sample& sample_;
  const ffi::DataType stored_;
};

ffi::Error linear_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer features, Buffer kernel, Buffer shift,
                          Buffer residual, Output out, Output values, std::string_view isa, int64_t activation,
                          bool flipped) {
  return for_each_sample(pool, {*out, *values}, 2, [&](const Sample& sample, const Workers& workers) {
    const MaskedCall call(sample, fault, mask, features);
    const int64_t inputs = last(features), outputs = last(*out);
    const Epilogue epilogue{call.problem.faulty,
                            nullptr,
                            is_absent(shift) ? nullptr : call.vector(shift, outputs),
                            call.any_rows(residual, outputs),
                            nullptr,
                            activation_of(activation, kLastActivation),
                            call.any_rows(*values, outputs)};
    const void* matrix = flipped ? call.matrix(kernel, outputs, inputs) : call.matrix(kernel, inputs, outputs);
    const RowEdges edges = call.edges();
    Problem problem = edges.problem(inputs, outputs, call.problem.dtype);
    problem.flipped = flipped;
    if (epilogue.values) edges.clear_padding(epilogue.values, outputs * ffi::ByteWidth(values->element_type()));
    kernels_for(isa).conv(problem, call.rows(features), matrix, epilogue, call.rows(*out, outputs), workers);
  });
}

ffi::Error linear_grad_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer features, Buffer cotangent,
                               Output out, std::string_view isa) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    const MaskedCall call(sample, fault, mask, features);
    const int64_t inputs = last(features), outputs = last(cotangent);
    const RowEdges edges = call.edges();
    kernels_for(isa).kernel_grad(edges.problem(inputs, outputs, call.problem.dtype), call.rows(features),
                                 call.rows(cotangent, outputs), call.problem.faulty, call.matrix(*out, inputs, outputs),
                                 workers);
  });
}

ffi::Error layer_norm_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer features, Buffer scale,
                              Buffer shift, Buffer residual, Output out, std::string_view isa, int64_t activation,
                              float epsilon) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    const MaskedCall call(sample, fault, mask, features);
    const int64_t channels = last(features);
    const Epilogue epilogue{call.problem.faulty,
                            call.vector(scale, channels),
                            call.vector(shift, channels),
                            call.any_rows(residual, channels),
                            nullptr,
                            activation_of(activation, kLastActivation)};
    kernels_for(isa).layer_norm(call.problem, call.rows(features), epilogue, epsilon, call.rows(*out), workers);
  });
}

ffi::Error layer_slopes_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer features, Buffer scale,
                                Buffer cotangent, Output for_features, Output for_scale, Output for_shift,
                                std::string_view isa, float epsilon) {
  const auto run = [&](const Sample& sample, const Workers& workers) {
    const MaskedCall call(sample, fault, mask, features);
    const int64_t channels = last(features);
    const LayerNormSlopes slopes{call.rows(*for_features), call.vector(*for_scale, channels),
                                 call.vector(*for_shift, channels)};
    kernels_for(isa).layer_slopes(call.problem, call.rows(features), call.vector(scale, channels), call.rows(cotangent),
                                  epsilon, slopes, workers);
  };
  return for_each_sample(pool, {*for_features, *for_scale, *for_shift}, 2, run);
}

ffi::Error activate_handler(ffi::ThreadPool pool, Buffer fault, Buffer mask, Buffer values, Buffer change, Output out,
                            std::string_view isa, int64_t activation) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    const MaskedCall call(sample, fault, mask, values);
    kernels_for(isa).activate(call.problem, call.rows(values), call.any_rows(change, last(values)),
                              activation_of(activation, kLastActivation), call.rows(*out), workers);
  });
}

template <int kOperands, int kResults = 1>
auto on_rows() {
  return giving<kResults>(taking<kOperands>()).template Attr<std::string_view>("isa");
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::on_rows;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_linear, sparsejax::linear_handler,
                              (on_rows<6, 2>().Attr<int64_t>("activation").Attr<bool>("flipped")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_linear_grad, sparsejax::linear_grad_handler, on_rows<4>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_layer_norm, sparsejax::layer_norm_handler,
                              on_rows<6>().Attr<int64_t>("activation").Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_layer_slopes, sparsejax::layer_slopes_handler,
                              (on_rows<5, 3>().Attr<float>("epsilon")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_activate, sparsejax::activate_handler,
                              on_rows<4>().Attr<int64_t>("activation"));

#pragma GCC visibility pop
