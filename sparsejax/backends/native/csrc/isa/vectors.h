// Vectors of SPARSEJAX_VECTOR_BYTES, and the operations on them whose best form depends on the instruction set.
#pragma once

#include "isa/builds.h"

#ifdef __OPTIMIZE__
#define SPARSEJAX_INLINE_LAMBDA __attribute__((always_inline))
#else
#define SPARSEJAX_INLINE_LAMBDA
#endif
#define SPARSEJAX_INLINE inline SPARSEJAX_INLINE_LAMBDA

#if defined(__aarch64__) && SPARSEJAX_VECTOR_BYTES == 16
#define SPARSEJAX_NEON
#endif

namespace sparsejax {
namespace {

constexpr int kVectorBytes = SPARSEJAX_VECTOR_BYTES;
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint16_t HalfWords __attribute__((vector_size(kVectorBytes / 2)));
typedef int32_t Integers __attribute__((vector_size(kVectorBytes)));
typedef int32_t HalfIntegers __attribute__((vector_size(kVectorBytes / 2)));
typedef int8_t Codes __attribute__((vector_size(kVectorBytes / 4)));

// The accumulators and their operands fill the registers: 16 of them, or 32 with AVX-512 and NEON. NEON has no
// multiply-add from memory, so it also holds a number of each row.
#ifdef SPARSEJAX_NEON
constexpr int kTileRows = 5, kTileVectors = 4;
#else
constexpr int kTileRows = 6, kTileVectors = kVectorBytes == 64 ? 4 : 2;
#endif

// Integer sums wrap, which is defined only for unsigned numbers.
SPARSEJAX_INLINE Integers plus(Integers a, Integers b) {
#if (defined(SPARSEJAX_AVX2) || defined(SPARSEJAX_AVX512)) && !defined(SPARSEJAX_FOUR_CODES)
  asm("vpaddd %1, %0, %0" : "+v"(a) : "v"(b));  // or GCC regroups and copies a tile's sums, and runs out of registers
  return a;
#else
  return Integers(Words(a) + Words(b));
#endif
}
SPARSEJAX_INLINE Floats plus(Floats a, Floats b) { return a + b; }
SPARSEJAX_INLINE Doubles plus(Doubles a, Doubles b) { return a + b; }

SPARSEJAX_INLINE Words load_half_words(const void* from) {
  HalfWords bits;
  std::memcpy(&bits, from, sizeof bits);
#ifdef SPARSEJAX_AVX2
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));  // GCC makes four instructions of the generic form
#elif defined(SPARSEJAX_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(SPARSEJAX_NEON)
  return Words(vmovl_u16(uint16x4_t(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

SPARSEJAX_INLINE void store_half_words(void* to, Words words) {
#ifdef SPARSEJAX_AVX2
  __m128i bits = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1));
#elif defined(SPARSEJAX_AVX512)
  __m256i bits = _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(words));
#else
  HalfWords bits = __builtin_convertvector(words, HalfWords);
#endif
  std::memcpy(to, &bits, sizeof bits);
}

// Copies fewer than `kBytes` bytes to the start of a buffer of that size, which holds zeros.
template <int kBytes>
SPARSEJAX_INLINE void load_first_bytes(void* to, const void* from, int64_t bytes) {
#ifdef SPARSEJAX_AVX512
  const __m512i some = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  std::memcpy(to, &some, kBytes);
#else
  std::memcpy(to, from, bytes);
#endif
}

// The other way.
template <int kBytes>
SPARSEJAX_INLINE void store_first_bytes(void* to, const void* from, int64_t bytes) {
#ifdef SPARSEJAX_AVX512
  __m512i all = {};
  if constexpr (kBytes == 32) {
    all = _mm512_castsi256_si512(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  } else {
    std::memcpy(&all, from, kBytes);
  }
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, all);
#else
  std::memcpy(to, from, bytes);
#endif
}

SPARSEJAX_INLINE Integers load_codes(const int8_t* from) {
#ifdef SPARSEJAX_AVX2
  return Integers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Codes codes;
  std::memcpy(&codes, from, sizeof codes);
  return __builtin_convertvector(codes, Integers);
#endif
}

SPARSEJAX_INLINE void store_codes(int8_t* to, Integers vector) {
#ifdef SPARSEJAX_AVX2
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(vector)), _mm256_extracti128_si256(__m256i(vector), 1));
  const __m128i codes = _mm_packs_epi16(halves, halves);
#else
  const Codes codes = __builtin_convertvector(vector, Codes);
#endif
  std::memcpy(to, &codes, sizeof(Codes));
}

}  // namespace
}  // namespace sparsejax
