#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512bw,avx512bf16"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512bf16")
#endif

#define SPARSEJAX_AVX512
#define SPARSEJAX_BFLOAT_DOT
#define SPARSEJAX_VECTOR_BYTES 64
#include "kernels/bfloat_table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::Products sparsejax::kAvx512BfloatProducts = kBfloatProducts<kAvx512Kernels>;
#endif
