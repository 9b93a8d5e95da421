#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512vnni")
#endif

#define SPARSEJAX_AVX512
#define SPARSEJAX_FOUR_CODES
#define SPARSEJAX_VECTOR_BYTES 64
#include "kernels/integer_conv.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::IntegerKernel sparsejax::kAvx512VnniKernel = integer_conv;
#endif
