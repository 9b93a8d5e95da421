// The builds of the kernels, one for each instruction set.
#pragma once

// Everything that the kernels take from outside is included here, before a file switches its instruction set
// on. Inline functions that the linker merges across files are then always the baseline version.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#if __has_include(<avxvnniintrin.h>)  // GCC 11 and Clang 12
#define SPARSEJAX_BUILDS_VNNI
#endif
#endif

#include "kernels/interface.h"
#include "runtime/scratch.h"

namespace sparsejax {

enum Isa { kPortable, kAvx2, kAvx512 };

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels, kAvx512Kernels;
extern const IntegerKernel kAvx2VnniKernel, kAvx512VnniKernel;
#endif

Isa best_isa();
// The kernels for `isa`, or for the best that this CPU has if that is less.
const Kernels& kernels_for(int64_t isa);
// The int8 kernel in VNNI instructions no wider than `isa`, or null if this CPU has none.
IntegerKernel vnni_kernel_for(int64_t isa);

}  // namespace sparsejax
