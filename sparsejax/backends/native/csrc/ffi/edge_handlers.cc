// XLA's entry points to the kernels that run on edges. native/_calls.py lists their operands.
#include "ffi/binding.h"
#include "isa/builds.h"

namespace sparsejax {
namespace {

constexpr size_t kEpilogueParts = 5, kEdgeParts = 7;

// One sample of a call, with checked views of its buffers. The edges are its last operands.
class EdgeCall {
 public:
  EdgeCall(const Sample& sample, Operands operands, const Buffer& features, int64_t outputs, int64_t groups)
      : sample_(sample), stored_(features.element_type()) {
    require(operands.size() >= kEdgeParts, "the edges are seven arrays");
    require(groups > 0 && last(features) % groups == 0 && outputs % groups == 0, "the groups must divide the channels");
    auto part = [&](size_t i) { return operand(operands, operands.size() - kEdgeParts + i); };
    const int64_t pairs = last(part(0)), taps = last(part(6)) - 1;
    auto side = [&](const Buffer& slots, const Buffer& rows) {
      return Side{sample.of<int32_t>(slots, {pairs}), sample.of<int32_t>(rows, {last(rows)}), last(rows)};
    };
    problem = {side(part(0), part(1)),
               side(part(3), part(4)),
               sample.of<int32_t>(part(6), {taps + 1}),
               taps,
               pairs,
               std::clamp<int64_t>(*sample.of<int32_t>(part(5), {}), 0, last(part(4))),
               groups,
               last(features) / groups,
               outputs / groups,
               dtype_of(features),
               *sample.of<int32_t>(part(2), {})};
    require(taps > 0 && problem.target.capacity > 0 && problem.inputs() > 0 && problem.outputs() > 0, "a size is zero");
  }

  Problem problem;

  ffi::DataType sums() const { return stored_ == ffi::S8 ? ffi::S32 : stored_ == ffi::F64 ? ffi::F64 : ffi::F32; }

  void* source_rows(const Buffer& buffer) const { return source_rows(buffer, stored_); }
  void* source_rows(const Buffer& buffer, ffi::DataType dtype) const {
    return sample_.of(buffer, dtype, {problem.source.capacity, problem.inputs()});
  }

  void* target_rows(const Buffer& buffer) const { return target_rows(buffer, stored_); }
  void* target_rows(const Buffer& buffer, ffi::DataType dtype) const {
    return sample_.of(buffer, dtype, {problem.target.capacity, problem.outputs()});
  }

  void* tap_matrices(const Buffer& buffer) const { return tap_matrices(buffer, stored_); }
  void* tap_matrices(const Buffer& buffer, ffi::DataType dtype) const {
    if (problem.flipped) return sample_.of(buffer, dtype, {problem.taps, problem.group_outputs, problem.inputs()});
    return sample_.of(buffer, dtype, {problem.taps, problem.group_inputs, problem.outputs()});
  }

  void* for_each_pair(const Buffer& buffer) const { return sample_.of(buffer, sums(), {problem.pair_capacity}); }

  void weigh(const Buffer& weights) { problem.weights = is_absent(weights) ? nullptr : for_each_pair(weights); }

  bool faulty(const Buffer& record) const { return *sample_.of<int32_t>(record, {3}) != 0; }

  // From the first operands.
  Epilogue epilogue(Operands operands, int64_t activation) const {
    require(operands.size() == kEpilogueParts + kEdgeParts, "an epilogue is five arrays");
    auto vector = [&](size_t i, ffi::DataType dtype) {
      return is_absent(operand(operands, i)) ? nullptr : sample_.of(operand(operands, i), dtype, {problem.outputs()});
    };
    return {faulty(operand(operands, 0)),
            vector(1, sums() == ffi::S32 ? ffi::F32 : sums()),
            vector(2, sums()),
            is_absent(operand(operands, 3)) ? nullptr : target_rows(operand(operands, 3)),
            vector(4, ffi::F32),
            activation_of(activation)};
  }

 private:
  const Sample& sample_;
  const ffi::DataType stored_;
};

ffi::Error conv_handler(ffi::ThreadPool pool, Buffer features, Buffer kernel, Buffer weights, Operands rest, Output out,
                        std::string_view isa, int64_t groups, int64_t activation, bool flipped) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    EdgeCall call(sample, rest, features, last(*out), groups);
    call.problem.flipped = flipped;
    call.weigh(weights);
    kernels_for(isa).conv(call.problem, call.source_rows(features), call.tap_matrices(kernel),
                          call.epilogue(rest, activation), call.target_rows(*out), workers);
  });
}

ffi::Error integer_conv_handler(ffi::ThreadPool pool, Buffer features, Buffer gains, Buffer kernel, Operands rest,
                                Output out, std::string_view isa, int64_t groups, int64_t activation) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    const EdgeCall call(sample, rest, features, last(kernel), groups);
    const Epilogue epilogue = call.epilogue(rest, activation);
    const bool codes = is_absent(gains);
    require(!codes || !epilogue.residual, "int8 codes take no residual");
    require(codes || (call.sums() == ffi::F32 && !call.problem.depthwise()), "these features cannot be quantised here");
    kernels_for(isa).integer_conv(
        call.problem, codes ? call.source_rows(features, ffi::S8) : call.source_rows(features),
        codes ? nullptr : static_cast<float*>(sample.of(gains, ffi::F32, {call.problem.inputs()})),
        static_cast<int8_t*>(call.tap_matrices(kernel, ffi::S8)), epilogue,
        codes ? call.target_rows(*out, epilogue.scale ? ffi::S8 : ffi::S32) : call.target_rows(*out), workers);
  });
}

ffi::Error kernel_grad_handler(ffi::ThreadPool pool, Buffer features, Buffer cotangent, Buffer weights, Buffer fault,
                               Operands edges, Output out, std::string_view isa, int64_t groups) {
  return for_each_sample(pool, {*out}, 3, [&](const Sample& sample, const Workers& workers) {
    EdgeCall call(sample, edges, features, last(cotangent), groups);
    call.weigh(weights);
    kernels_for(isa).kernel_grad(call.problem, call.source_rows(features), call.target_rows(cotangent),
                                 call.faulty(fault), call.tap_matrices(*out), workers);
  });
}

ffi::Error edge_dots_handler(ffi::ThreadPool pool, Buffer features, Buffer kernel, Buffer cotangent, Operands edges,
                             Output out, std::string_view isa) {
  return for_each_sample(pool, {*out}, 1, [&](const Sample& sample, const Workers& workers) {
    const EdgeCall call(sample, edges, features, last(kernel), 1);
    kernels_for(isa).edge_dots(call.problem, call.source_rows(features), call.tap_matrices(kernel),
                               call.target_rows(cotangent), call.for_each_pair(*out), workers);
  });
}

ffi::Error max_pool_handler(ffi::ThreadPool pool, Buffer features, Buffer fault, Operands edges, Output out,
                            Output winners, std::string_view isa) {
  return for_each_sample(pool, {*out, *winners}, 2, [&](const Sample& sample, const Workers& workers) {
    const EdgeCall call(sample, edges, features, last(features), 1);
    void* rows = is_absent(*winners) ? nullptr : call.target_rows(*winners, ffi::S32);
    kernels_for(isa).max_pool(call.problem, call.source_rows(features), call.faulty(fault), call.target_rows(*out),
                              static_cast<int32_t*>(rows), workers);
  });
}

ffi::Error unpool_handler(ffi::ThreadPool pool, Buffer values, Buffer winners, Buffer fault, Operands edges, Output out,
                          std::string_view isa) {
  return for_each_sample(pool, {*out}, 2, [&](const Sample& sample, const Workers& workers) {
    const EdgeCall call(sample, edges, values, last(values), 1);
    kernels_for(isa).unpool(call.problem, call.source_rows(values),
                            static_cast<int32_t*>(call.source_rows(winners, ffi::S32)), call.faulty(fault),
                            call.target_rows(*out), workers);
  });
}

}  // namespace
}  // namespace sparsejax

#pragma GCC visibility push(default)

using sparsejax::with_isa;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_conv, sparsejax::conv_handler,
                              with_isa<3>().Attr<int64_t>("groups").Attr<int64_t>("activation").Attr<bool>("flipped"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_integer_conv, sparsejax::integer_conv_handler,
                              with_isa<3>().Attr<int64_t>("groups").Attr<int64_t>("activation"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_kernel_grad, sparsejax::kernel_grad_handler,
                              with_isa<4>().Attr<int64_t>("groups"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_edge_dots, sparsejax::edge_dots_handler, with_isa<3>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_max_pool, sparsejax::max_pool_handler, (with_isa<2, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(sparsejax_unpool, sparsejax::unpool_handler, with_isa<3>());

#pragma GCC visibility pop
