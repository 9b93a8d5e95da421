#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#include <cpuid.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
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
bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }

// Intel's cores issue `vdpbf16ps` so seldom that it does no more work than their float32 multiply-adds.
bool has_quick_bfloat_dot() { return __builtin_cpu_is("amd"); }
#endif

#ifdef __ARM_FEATURE_DOTPROD
bool has_neon_dot() { return true; }
#elif defined(SPARSEJAX_BUILDS_NEON_DOT)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

#ifdef SPARSEJAX_BUILDS_NEON_BFLOAT
bool has_neon_bf16() {
  constexpr unsigned long kBf16 = 1 << 14;  // `HWCAP2_BF16`, which older headers lack
  return has_neon_dot() && getauxval(AT_HWCAP2) & kBf16;
}

// Arm's own cores issue `bfdot` as often as a float32 multiply-add. Apple's do not.
bool has_quick_bfloat_dot() {
  uint64_t identity = 0;
  if (getauxval(AT_HWCAP) & HWCAP_CPUID) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return (identity >> 24 & 0xff) == 'A';
}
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
#ifdef SPARSEJAX_BUILDS_NEON_BFLOAT
      {"NEON with dot product and BF16", has_neon_bf16(),
       with_products(with_integer_conv(kPortableKernels, kNeonDotKernel), kNeonBfloatProducts), has_quick_bfloat_dot()},
#endif
#ifdef __x86_64__
      {"AVX2", has_avx2(), kAvx2Kernels},
#ifdef SPARSEJAX_BUILDS_VNNI
      {"AVX2 with VNNI", has_avx2_vnni(), with_integer_conv(kAvx2Kernels, kAvx2VnniKernel)},
#endif
      {"AVX-512", has_avx512(), kAvx512Kernels},
#ifdef SPARSEJAX_BUILDS_VNNI
      {"AVX-512 with VNNI", has_avx512_vnni(), with_integer_conv(kAvx512Kernels, kAvx512VnniKernel)},
      {"AVX-512 with VNNI and BF16", has_avx512_bf16(),
       with_products(with_integer_conv(kAvx512Kernels, kAvx512VnniKernel), kAvx512BfloatProducts),
       has_quick_bfloat_dot()},
#endif
#endif
  };
}

}  // namespace

const std::vector<Build>& runnable_builds() {
  static const std::vector<Build> runnable = [] {
    std::vector<Build> builds;
    for (const Build& build : all_builds()) {
      if (build.runs_here) builds.insert(builds.end() - !build.is_faster, build);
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
