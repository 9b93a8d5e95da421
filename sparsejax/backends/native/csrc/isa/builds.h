// The builds of the kernels, one for each instruction set.
#pragma once

// Everything that the kernels take from outside is included here, before a file switches its instruction set
// on. Inline functions that the linker merges across files are then always the baseline version.
#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#if __has_include(<avxvnniintrin.h>)  // GCC 11 and Clang 12
#define SPARSEJAX_BUILDS_VNNI
#endif
#endif

#ifdef __aarch64__
#include <arm_neon.h>
// An older Clang offers the dot product only if the whole file may use it.
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && (__clang_major__ >= 16 || __GNUC__ >= 9))
#define SPARSEJAX_BUILDS_NEON_DOT
#endif
#if defined(__linux__) && (__clang_major__ >= 16 || __GNUC__ >= 11)
#define SPARSEJAX_BUILDS_NEON_BFLOAT
#endif
#endif

#include "kernels/interface.h"
#include "runtime/scratch.h"

namespace sparsejax {

struct Build {
  const char* name;
  bool runs_here;
  Kernels kernels;
  bool is_faster = true;  // than those before it, on this CPU
};

// The builds that this CPU can run, the best last.
const std::vector<Build>& runnable_builds();

// A cached executable may come from another machine, so a name that this CPU cannot run stands for its best build.
const Kernels& kernels_for(std::string_view name);

constexpr Kernels with_products(Kernels kernels, const Products& products) {
  static_cast<Products&>(kernels) = products;
  return kernels;
}

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels, kAvx512Kernels;
extern const IntegerKernel kAvx2VnniKernel, kAvx512VnniKernel;
extern const Products kAvx512BfloatProducts;
#endif
#ifdef SPARSEJAX_BUILDS_NEON_DOT
extern const IntegerKernel kNeonDotKernel;
#endif
#ifdef SPARSEJAX_BUILDS_NEON_BFLOAT
extern const Products kNeonBfloatProducts;
#endif

}  // namespace sparsejax
