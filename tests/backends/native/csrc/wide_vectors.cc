// The kernels with AVX-512's vector width and tiles, and its words of int8 and of bfloat16, in baseline instructions,
// so that any machine tests that shape.
#define SPARSEJAX_FOUR_CODES
#define SPARSEJAX_VECTOR_BYTES 64
#include "kernels/bfloat_table.h"
#include "kernels/table.h"

extern const sparsejax::Kernels kWideKernels;
const sparsejax::Kernels kWideKernels =
    sparsejax::with_products(sparsejax::kKernels, sparsejax::kBfloatProducts<sparsejax::kKernels>);
