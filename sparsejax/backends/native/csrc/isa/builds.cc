#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#include <cpuid.h>
#endif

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

IntegerKernel vnni_kernel_for([[maybe_unused]] int64_t isa) {
#ifdef SPARSEJAX_BUILDS_VNNI
  // Only recent compilers can ask for this one by name.
  static const bool has_avx_vnni = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
  }();
  isa = std::min<int64_t>(isa, best_isa());
  if (isa == kAvx512 && __builtin_cpu_supports("avx512vnni")) return kAvx512VnniKernel;
  if (isa >= kAvx2 && has_avx_vnni) return kAvx2VnniKernel;
#endif
  return nullptr;
}

}  // namespace sparsejax
