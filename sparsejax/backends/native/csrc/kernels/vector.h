// Conversion between stored numbers and vectors of accumulators.
#pragma once

#include "isa/bfloat_words.h"

namespace sparsejax {
namespace {

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class Stored>
using Accumulator = std::conditional_t<std::is_integral_v<Stored>, int32_t,
                                       std::conditional_t<std::is_same_v<Stored, double>, double, float>>;
template <class Stored>
using Vector = std::conditional_t<std::is_integral_v<Stored>, Integers,
                                  std::conditional_t<std::is_same_v<Stored, double>, Doubles, Floats>>;
template <class Stored>
constexpr int64_t kLanes = kVectorBytes / sizeof(Accumulator<Stored>);

SPARSEJAX_INLINE Words select(Words mask, Words yes, Words no) { return (mask & yes) | (~mask & no); }

template <class Stored>
SPARSEJAX_INLINE Vector<Stored> load(const Stored* from) {
  if constexpr (std::is_same_v<Stored, Bfloat16>) {
    return Floats(load_half_words(from) << 16);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    Words bits = load_half_words(from), size = bits & 0x7fff;
    Words normal = (size << 13) + (112u << 23);
    // XLA's threads flush float32 subnormals, so none may appear on the way.
    Words subnormal = Words(Floats(normal + (1u << 23)) - 0x1p-14f);
    Words wide = select(Words(size < 0x400), subnormal, normal + (Words(size >= 0x7c00) & (112u << 23)));
    return Floats(wide | (bits & 0x8000) << 16);
  } else if constexpr (std::is_same_v<Stored, int8_t>) {
    return load_codes(from);
  } else {
    Vector<Stored> vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
}

// Half precision rounds to nearest, with ties to even.
template <class Stored>
SPARSEJAX_INLINE void store(Stored* to, Vector<Stored> vector) {
  if constexpr (std::is_same_v<Stored, Bfloat16>) {
    store_as_bfloats(to, vector);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    Words bits = Words(vector), size = bits & 0x7fffffff;
    Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words subnormal = Words(Floats(size) + 0.5f) - (126u << 23);
    Words beyond = (Words(vector != vector) & 0x200) | 0x7c00;
    Words finite = select(Words(size < (113u << 23)), subnormal, normal);
    store_half_words(to, select(Words(size >= (143u << 23)), beyond, finite) | (bits >> 16 & 0x8000));
  } else if constexpr (std::is_same_v<Stored, int8_t>) {
    store_codes(to, vector);
  } else {
    std::memcpy(to, &vector, sizeof vector);
  }
}

// Loads `size` numbers, which may be fewer than a vector, and zeros after them.
template <class Stored>
SPARSEJAX_INLINE Vector<Stored> load_some(const Stored* from, int64_t size) {
  if (size >= kLanes<Stored>) return load(from);
  Stored some[kLanes<Stored>] = {};
  load_first_bytes<sizeof some>(some, from, size * sizeof(Stored));
  return load(some);
}

// Stores the first `size` numbers, which may be fewer than a vector.
template <class Stored>
SPARSEJAX_INLINE void store_some(Stored* to, Vector<Stored> vector, int64_t size) {
  if (size >= kLanes<Stored>) return store(to, vector);
  Stored some[kLanes<Stored>];
  store(some, vector);
  store_first_bytes<sizeof some>(to, some, size * sizeof(Stored));
}

// Calls `visit(channel, size)` for each vector of a row. Only in the last call is `size` not a constant.
template <class Stored, class Visit>
SPARSEJAX_INLINE void for_each_vector(int64_t channels, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes<Stored> <= channels; i += kLanes<Stored>) visit(i, kLanes<Stored>);
  if (i < channels) visit(i, channels - i);
}

// Converts `size` numbers, and fills the last vector of `to` with zeros.
template <class Stored>
SPARSEJAX_INLINE void widen(const Stored* from, Accumulator<Stored>* to, int64_t size) {
  int64_t i = 0;
  for (; i + kLanes<Stored> <= size; i += kLanes<Stored>) store(to + i, load(from + i));
  if (i < size) store(to + i, load_some(from + i, size - i));
}

// Makes a word of each number of `first` and that of any `second`, and fills the last vector of `to` with zeros.
SPARSEJAX_INLINE void join(const Bfloat16* first, const Bfloat16* second, float* to, int64_t size) {
  for_each_vector<float>(size, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
    store(to + i, exact_words(load_some(first + i, lanes), second ? load_some(second + i, lanes) : Floats{}));
  });
}

// Converts `size` numbers. `from` is read in whole vectors.
template <class Stored>
SPARSEJAX_INLINE void narrow(const Accumulator<Stored>* from, Stored* to, int64_t size) {
  int64_t i = 0;
  for (; i + kLanes<Stored> <= size; i += kLanes<Stored>) store(to + i, load(from + i));
  if (i < size) store_some(to + i, load(from + i), size - i);
}

template <class Stored>
void fill_with_nan(Stored* to, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<Stored>) store_some(to + i, Vector<Stored>{} + NAN, size - i);
}

template <class Stored>
SPARSEJAX_INLINE void prefetch(const Stored* from, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(Stored)) __builtin_prefetch(from + i);
}

// Fetches the line `distance` numbers on, which may lie past the array's end.
template <class Stored>
SPARSEJAX_INLINE void prefetch_after(const Stored* from, int64_t distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + distance * sizeof(Stored)));
}

// A row of channels in which every group starts on a vector. Depthwise channels count as one group.
template <class Stored>
struct PaddedRow {
  int64_t groups, group_size, group_stride, stride;

  PaddedRow(const Problem& problem, int64_t channels)
      : groups(problem.depthwise() ? 1 : problem.groups),
        group_size(channels / groups),
        group_stride(round_up(group_size, kLanes<Stored>)),
        stride(groups * group_stride) {}

  SPARSEJAX_INLINE void read(const Stored* from, Accumulator<Stored>* to) const {
    for (int64_t g = 0; g < groups; ++g) widen(from + g * group_size, to + g * group_stride, group_size);
  }

  SPARSEJAX_INLINE void write(const Accumulator<Stored>* from, Stored* to) const {
    for (int64_t g = 0; g < groups; ++g) narrow(from + g * group_stride, to + g * group_size, group_size);
  }
};

}  // namespace
}  // namespace sparsejax
