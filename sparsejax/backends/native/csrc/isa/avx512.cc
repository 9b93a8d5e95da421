#include "isa/builds.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512bw"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw")
#endif

#define SPARSEJAX_AVX512
#define SPARSEJAX_VECTOR_BYTES 64
#include "kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::Kernels sparsejax::kAvx512Kernels = kKernels;
#endif
