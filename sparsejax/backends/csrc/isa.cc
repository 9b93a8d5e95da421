#include "isa.h"

namespace sparsejax {

Isa best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortable;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") ? kAvx512 : kAvx2;
#else
  return kPortable;
#endif
}

const Kernels& kernels_for([[maybe_unused]] int64_t isa) {
#ifdef __x86_64__
  isa = std::min<int64_t>(isa, best_isa());
  if (isa == kAvx512) return kAvx512Kernels;
  if (isa == kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

}  // namespace sparsejax
