// The entry points of one instruction set. Included once by each build in isa/, and private to it.
#pragma once

#include "kernels/conv.h"
#include "kernels/integer_conv.h"
#include "kernels/kernel_grad.h"
#include "kernels/pool.h"

namespace sparsejax {
namespace {

template <template <class> class Kernel, class... Arguments>
void run_typed(const Problem& problem, Arguments... arguments) {
  switch (problem.dtype) {
    case Dtype::kFloat32: return Kernel<float>::run(problem, arguments...);
    case Dtype::kFloat64: return Kernel<double>::run(problem, arguments...);
    case Dtype::kBfloat16: return Kernel<Bfloat16>::run(problem, arguments...);
    case Dtype::kFloat16: return Kernel<Float16>::run(problem, arguments...);
    case Dtype::kInt8: throw std::invalid_argument("features must be floating");
  }
}

using In = const void*;
using Pool = const Workers&;
constexpr Kernels kKernels = {run_typed<Conv, In, In, const Epilogue&, void*, Pool>,
                              run_typed<KernelGrad, In, In, void*, Pool>,
                              run_typed<EdgeDots, In, In, In, void*, Pool>,
                              run_typed<MaxPool, In, bool, void*, int32_t*, Pool>,
                              run_typed<Unpool, In, const int32_t*, bool, void*, Pool>,
                              integer_conv};

}  // namespace
}  // namespace sparsejax
