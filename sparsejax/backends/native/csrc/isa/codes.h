// Exact dot products of int8 codes, a 32-bit word of them at a time.
#pragma once

#include "isa/vectors.h"

namespace sparsejax {
namespace {

// Input codes as a tile reads them, each raised by `kRaise`, which a sum's start makes up for.
template <class InputCode, class WeightCode, int kRaise = 0>
struct CodeWord {
  using Input = InputCode;
  using Weight = WeightCode;
  static constexpr int kCodes = 4 / sizeof(Input), kOffset = kRaise;
  static constexpr bool kHoldsNegatives = std::is_signed_v<InputCode> || kRaise;
  int32_t bits;
};

// VNNI takes the inputs unsigned. Without it or Arm's dot product, bytes would saturate or overflow.
#if defined(SPARSEJAX_FOUR_CODES) && defined(SPARSEJAX_NEON)
using AnyCodes = CodeWord<int8_t, int8_t>;
#elif defined(SPARSEJAX_FOUR_CODES)
using AnyCodes = CodeWord<uint8_t, int8_t, 128>;
#else
using AnyCodes = CodeWord<int16_t, int16_t>;
#endif

// For inputs of which none is negative, as after a ReLU. x86's older byte instruction adds two products in 16 bits, and
// 2 * 127 * 128 fits.
#if (defined(SPARSEJAX_AVX2) || defined(SPARSEJAX_AVX512)) && !defined(SPARSEJAX_FOUR_CODES)
using RectifiedCodes = CodeWord<uint8_t, int8_t>;

SPARSEJAX_INLINE Integers multiply_add(Integers sums, Integers weights, RectifiedCodes word) {
  const Integers inputs = Integers{} + word.bits;
#ifdef SPARSEJAX_AVX512
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(inputs), __m512i(weights));
  return plus(sums, Integers(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
#else
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(inputs), __m256i(weights));
  return plus(sums, Integers(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
#endif
}
#else
using RectifiedCodes = AnyCodes;
#endif

// The rest of the last word may hold anything, since its weights are zero.
template <class Word>
SPARSEJAX_INLINE void stage_codes(const int8_t* __restrict from, Word* __restrict words, int64_t size) {
  typedef int8_t Sixteen __attribute__((vector_size(16)));
  auto* to = reinterpret_cast<char*>(words);
  int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    Sixteen codes;
    std::memcpy(&codes, from + i, sizeof codes);
    if constexpr (Word::kCodes == 4) {
      codes ^= -Word::kOffset;
      std::memcpy(to + i, &codes, sizeof codes);
    } else {
#if defined(SPARSEJAX_AVX2) || defined(SPARSEJAX_AVX512)
      const __m256i staged = _mm256_cvtepi8_epi16(__m128i(codes));
#else
      typedef int16_t Wide __attribute__((vector_size(32)));
      const Wide staged = __builtin_convertvector(codes, Wide);
#endif
      std::memcpy(to + 2 * i, &staged, sizeof staged);
    }
  }
  for (; i < size; ++i) {
    const typename Word::Input code = from[i] + Word::kOffset;
    std::memcpy(to + i * sizeof code, &code, sizeof code);
  }
}

// Adds to each lane the dot product of its word of weights with the word of inputs. Sums wrap.
SPARSEJAX_INLINE Integers multiply_add(Integers sums, Integers weights, AnyCodes word) {
  const Integers inputs = Integers{} + word.bits;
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
  constexpr int kBits = 32 / AnyCodes::kCodes;
  Words total = Words(sums);
  for (int shift = 0; shift < 32; shift += kBits) {
    const Words input = Words(inputs) << shift, weight = Words(weights) << shift;
    const Integers code = AnyCodes::kOffset ? Integers(input >> (32 - kBits)) : Integers(input) >> (32 - kBits);
    total += Words(code * (Integers(weight) >> (32 - kBits)));
  }
  return Integers(total);
#endif
}

}  // namespace
}  // namespace sparsejax
