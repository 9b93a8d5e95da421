// Exact dot products of int8 codes, a 32-bit word of them at a time.
//
// With SPARSEJAX_FOUR_CODES a word holds four bytes. VNNI takes the inputs unsigned, so they are raised by 128, which
// each sum's start makes up for. Otherwise it holds two 16-bit numbers, since the byte instructions before VNNI and
// Arm's dot product saturate or overflow.
#pragma once

#include "isa/vectors.h"

namespace sparsejax {
namespace {

#if defined(SPARSEJAX_FOUR_CODES) && defined(SPARSEJAX_NEON)
typedef int8_t __attribute__((may_alias)) InputCode;
typedef int8_t __attribute__((may_alias)) WeightCode;
constexpr int kInputOffset = 0;
#elif defined(SPARSEJAX_FOUR_CODES)
typedef uint8_t __attribute__((may_alias)) InputCode;
typedef int8_t __attribute__((may_alias)) WeightCode;
constexpr int kInputOffset = 128;
#else
typedef int16_t __attribute__((may_alias)) InputCode;
typedef int16_t __attribute__((may_alias)) WeightCode;
constexpr int kInputOffset = 0;
#endif
constexpr int kCodesInWord = 4 / sizeof(InputCode);

// The rest of the last word may hold anything, since its weights are zero.
SPARSEJAX_INLINE void stage_codes(const int8_t* __restrict from, int32_t* __restrict words, int64_t size) {
  typedef int8_t Sixteen __attribute__((vector_size(16)));
  InputCode* to = reinterpret_cast<InputCode*>(words);
  int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    Sixteen codes;
    std::memcpy(&codes, from + i, sizeof codes);
#if defined(SPARSEJAX_FOUR_CODES)
    const Sixteen staged = codes ^ -kInputOffset;
#elif defined(SPARSEJAX_AVX2) || defined(SPARSEJAX_AVX512)
    const __m256i staged = _mm256_cvtepi8_epi16(__m128i(codes));
#else
    typedef int16_t Wide __attribute__((vector_size(32)));
    const Wide staged = __builtin_convertvector(codes, Wide);
#endif
    std::memcpy(to + i, &staged, sizeof staged);
  }
  for (; i < size; ++i) to[i] = from[i] + kInputOffset;
}

// Adds to each lane the dot product of its word of weights with the word of inputs. Sums wrap.
SPARSEJAX_INLINE Integers multiply_add(Integers sums, Integers weights, int32_t word) {
  const Integers inputs = Integers{} + word;
#if defined(SPARSEJAX_AVX512) && defined(SPARSEJAX_FOUR_CODES)
  return Integers(_mm512_dpbusd_epi32(__m512i(sums), __m512i(inputs), __m512i(weights)));
#elif defined(SPARSEJAX_AVX2) && defined(SPARSEJAX_FOUR_CODES)
  return Integers(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(inputs), __m256i(weights)));
#elif defined(SPARSEJAX_NEON) && defined(SPARSEJAX_FOUR_CODES)
  return Integers(vdotq_s32(int32x4_t(sums), int8x16_t(inputs), int8x16_t(weights)));
#elif defined(SPARSEJAX_NEON)
  const int16x8_t left = int16x8_t(inputs), right = int16x8_t(weights);
  return plus(sums,
              Integers(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right))));
#elif defined(SPARSEJAX_AVX512)
  return plus(sums, Integers(_mm512_madd_epi16(__m512i(inputs), __m512i(weights))));
#elif defined(SPARSEJAX_AVX2)
  return plus(sums, Integers(_mm256_madd_epi16(__m256i(inputs), __m256i(weights))));
#elif defined(__SSE2__) && SPARSEJAX_VECTOR_BYTES == 16 && !defined(SPARSEJAX_FOUR_CODES)
  return plus(sums, Integers(_mm_madd_epi16(__m128i(inputs), __m128i(weights))));
#else
  constexpr int kBits = 32 / kCodesInWord;
  Words total = Words(sums);
  for (int shift = 0; shift < 32; shift += kBits) {
    const Words input = Words(inputs) << shift, weight = Words(weights) << shift;
    const Integers code = kInputOffset ? Integers(input >> (32 - kBits)) : Integers(input) >> (32 - kBits);
    total += Words(code * (Integers(weight) >> (32 - kBits)));
  }
  return Integers(total);
#endif
}

}  // namespace
}  // namespace sparsejax
