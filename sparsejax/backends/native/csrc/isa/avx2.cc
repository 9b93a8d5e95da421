#include "isa/builds.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define SPARSEJAX_AVX2
#define SPARSEJAX_VECTOR_BYTES 32
#include "kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::Kernels sparsejax::kAvx2Kernels = kKernels;
#endif
