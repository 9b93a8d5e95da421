// 16-byte vectors in the instructions that every CPU of its kind has: SSE2, NEON or scalar code.
#include "isa/builds.h"

#define SPARSEJAX_VECTOR_BYTES 16
#include "kernels/table.h"

const sparsejax::Kernels sparsejax::kPortableKernels = kKernels;
