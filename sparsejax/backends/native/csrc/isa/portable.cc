// 16-byte vectors, which the compiler maps to SSE2, NEON or scalar code.
#include "isa/builds.h"

#define SPARSEJAX_VECTOR_BYTES 16
#include "kernels/table.h"

const sparsejax::Kernels sparsejax::kPortableKernels = kKernels;
