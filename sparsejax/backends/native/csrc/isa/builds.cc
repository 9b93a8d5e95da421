#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#include <cpuid.h>
#endif
#if defined(SPARSEJAX_BUILDS_NEON_DOT) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

namespace sparsejax {
namespace {

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }
#endif

#ifdef SPARSEJAX_BUILDS_VNNI
// Only recent compilers can ask for this one by name.
bool has_avx2_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#endif

#ifdef __ARM_FEATURE_DOTPROD
bool has_neon_dot() { return true; }
#elif defined(SPARSEJAX_BUILDS_NEON_DOT)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

[[maybe_unused]] Kernels with_integer_conv(Kernels kernels, IntegerKernel integer_conv) {
  kernels.integer_conv = integer_conv;
  return kernels;
}

// From the slowest to the fastest.
std::vector<Build> all_builds() {
  return {
#ifdef __aarch64__
      {"NEON", true, kPortableKernels},
#else
      {"portable", true, kPortableKernels},
#endif
#ifdef SPARSEJAX_BUILDS_NEON_DOT
      {"NEON with dot product", has_neon_dot(), with_integer_conv(kPortableKernels, kNeonDotKernel)},
#endif
#ifdef __x86_64__
      {"AVX2", has_avx2(), kAvx2Kernels},
#ifdef SPARSEJAX_BUILDS_VNNI
      {"AVX2 with VNNI", has_avx2_vnni(), with_integer_conv(kAvx2Kernels, kAvx2VnniKernel)},
#endif
      {"AVX-512", has_avx512(), kAvx512Kernels},
#ifdef SPARSEJAX_BUILDS_VNNI
      {"AVX-512 with VNNI", has_avx512_vnni(), with_integer_conv(kAvx512Kernels, kAvx512VnniKernel)},
#endif
#endif
  };
}

}  // namespace

const std::vector<Build>& runnable_builds() {
  static const std::vector<Build> runnable = [] {
    std::vector<Build> builds;
    for (const Build& build : all_builds()) {
      if (build.runs_here) builds.push_back(build);
    }
    return builds;
  }();
  return runnable;
}

const Kernels& kernels_for(std::string_view name) {
  for (const Build& build : runnable_builds()) {
    if (build.name == name) return build.kernels;
  }
  return runnable_builds().back().kernels;
}

}  // namespace sparsejax
