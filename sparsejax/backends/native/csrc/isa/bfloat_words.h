// Dot products of bfloat16 numbers, a 32-bit word of two at a time, with float32 sums.
#pragma once

#include "isa/vectors.h"

namespace sparsejax {
namespace {

// The first number is the low half. A vector of words travels as `Floats`, and only `multiply_add` looks inside.
struct __attribute__((may_alias)) BfloatWord {
  uint32_t bits;
};

// The numbers that a tile takes from one factor.
template <class Factor>
constexpr int64_t kStep = std::is_same_v<Factor, BfloatWord> ? 2 : 1;

// Adds to each lane the dot product of its word with `word`. The products are exact.
SPARSEJAX_INLINE Floats multiply_add(Floats sums, Floats words, BfloatWord word) {
  const Words left = Words{} + word.bits, right = Words(words);
#if defined(SPARSEJAX_BFLOAT_DOT) && defined(SPARSEJAX_AVX512)
  return Floats(_mm512_dpbf16_ps(__m512(sums), __m512bh(right), __m512bh(left)));
#elif defined(SPARSEJAX_BFLOAT_DOT)
  return Floats(vbfdotq_f32(float32x4_t(sums), bfloat16x8_t(right), bfloat16x8_t(left)));
#else
  sums += Floats(left & 0xffff0000) * Floats(right & 0xffff0000);
  return sums + Floats(left << 16) * Floats(right << 16);
#endif
}

// The nearest bfloat16 numbers, with ties to even, in the low half of each lane.
SPARSEJAX_INLINE Words bfloat_bits(Floats numbers) {
  const Words bits = Words(numbers), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return numbers != numbers ? Words{} + 0x7fc0 : rounded;
}

SPARSEJAX_INLINE void store_as_bfloats(void* to, Floats numbers) {
#if defined(SPARSEJAX_BFLOAT_DOT) && defined(SPARSEJAX_AVX512)
  const __m256bh rounded = _mm512_cvtneps_pbh(__m512(numbers));
  std::memcpy(to, &rounded, sizeof rounded);
#else
  store_half_words(to, bfloat_bits(numbers));
#endif
}

// The words of each lane's two numbers, which must already be bfloat16 ones.
SPARSEJAX_INLINE Floats exact_words(Floats first, Floats second) { return Floats(Words(first) >> 16 | Words(second)); }

// The same for any numbers.
SPARSEJAX_INLINE Floats rounded_words(Floats first, Floats second) {
#if defined(SPARSEJAX_BFLOAT_DOT) && defined(SPARSEJAX_AVX512)
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  return Floats(_mm512_permutexvar_epi16(__m512i(places), __m512i(_mm512_cvtne2ps_pbh(__m512(second), __m512(first)))));
#else
  return Floats(bfloat_bits(first) | bfloat_bits(second) << 16);
#endif
}

}  // namespace
}  // namespace sparsejax
