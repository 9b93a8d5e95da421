#include "isa/builds.h"

#ifdef SPARSEJAX_BUILDS_NEON_DOT
#if !defined(__ARM_FEATURE_DOTPROD) && defined(__clang__)
#define SPARSEJAX_PUSHED_TARGET
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define SPARSEJAX_FOUR_CODES
#define SPARSEJAX_VECTOR_BYTES 16
#include "kernels/integer_conv.h"

#ifdef SPARSEJAX_PUSHED_TARGET
#pragma clang attribute pop
#endif

const sparsejax::IntegerKernel sparsejax::kNeonDotKernel = integer_conv;
#endif
