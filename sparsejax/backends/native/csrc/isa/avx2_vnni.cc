#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_VNNI
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,avxvnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avxvnni")
#endif

#define SPARSEJAX_AVX2
#define SPARSEJAX_FOUR_CODES
#define SPARSEJAX_VECTOR_BYTES 32
#include "kernels/integer_conv.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::IntegerKernel sparsejax::kAvx2VnniKernel = integer_conv;
#endif
