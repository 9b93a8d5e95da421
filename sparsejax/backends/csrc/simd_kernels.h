// The entry points of one instruction set. Included once by each isa_*.cc, and private to it.
#pragma once

#include "simd_conv.h"
#include "simd_kernel_grad.h"

namespace sparsejax {
namespace {

template <template <class> class Kernel, class... Arguments>
void run_typed(const Problem& problem, const Arguments&... arguments) {
  switch (problem.dtype) {
    case Dtype::kFloat32: return Kernel<float>(problem, arguments...).run();
    case Dtype::kFloat64: return Kernel<double>(problem, arguments...).run();
    case Dtype::kBfloat16: return Kernel<Bfloat16>(problem, arguments...).run();
    case Dtype::kFloat16: return Kernel<Float16>(problem, arguments...).run();
  }
}

void conv(const Problem& problem, const void* features, const void* kernel, const void* bias, void* out,
          const Workers& workers) {
  run_typed<Conv>(problem, features, kernel, bias, out, workers);
}

void kernel_grad(const Problem& problem, const void* features, const void* cotangent, void* out,
                 const Workers& workers) {
  run_typed<KernelGrad>(problem, features, cotangent, out, workers);
}

}  // namespace
}  // namespace sparsejax
