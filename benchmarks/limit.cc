// Bare loops of multiply-adds, whose speed no kernel on this CPU can pass. limit.py compiles and times them.
#include <cstdint>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Floats __attribute__((vector_size(kBytes)));

// Enough sums that none waits for its last step, and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

// Returns how many multiplications and additions it has done.
template <class Step>
double repeat(int64_t steps, int products, Step step) {
  static volatile Floats unknown = Floats{} + 0.5f;  // so that the compiler can neither merge nor drop the sums
  Floats sums[kSums];
  const Floats factor = unknown;
  for (Floats& sum : sums) sum = unknown;
  for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = step(sum, factor);
  }
  volatile Floats kept;
  for (Floats sum : sums) kept = sum;
  return 2.0 * products * steps * kSums * (kBytes / sizeof(float));
}

extern "C" double float32(int64_t steps) {
  return repeat(steps, 1, [](Floats sum, Floats factor) { return sum * factor + factor; });
}

// Without an instruction of its own, bfloat16 is multiplied as float32.
extern "C" double bfloat16(int64_t steps) {
#ifdef __AVX512BF16__
  return repeat(steps, 2, [](Floats sum, Floats factor) {
    return Floats(_mm512_dpbf16_ps(sum, __m512bh(factor), __m512bh(factor)));
  });
#else
  return float32(steps);
#endif
}
