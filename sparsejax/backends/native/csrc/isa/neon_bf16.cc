#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_NEON_BFLOAT
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("bf16"))), apply_to = function)
#elif !defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#pragma GCC target("arch=armv8.2-a+bf16")
#endif

#define SPARSEJAX_BFLOAT_DOT
#define SPARSEJAX_VECTOR_BYTES 16
#include "kernels/bfloat_table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const sparsejax::Products sparsejax::kNeonBfloatProducts = kBfloatProducts<kPortableKernels>;
#endif
