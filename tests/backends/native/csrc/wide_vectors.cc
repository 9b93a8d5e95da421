// The kernels with AVX-512's vector width and tiles and VNNI's packing of int8, in baseline instructions, so that any
// machine tests that shape.
#define SPARSEJAX_FOUR_CODES
#define SPARSEJAX_VECTOR_BYTES 64
#include "kernels/table.h"

extern const sparsejax::Kernels kWideKernels;
const sparsejax::Kernels kWideKernels = sparsejax::kKernels;
