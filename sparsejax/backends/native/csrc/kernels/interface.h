// The convolution kernels' interface. Each instruction set has its own build of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/workers.h"

namespace sparsejax {

enum class Dtype { kFloat32, kFloat64, kBfloat16, kFloat16, kInt8 };

// One end of the edges. No index in it is trusted.
struct Side {
  const int32_t* slots;  // [lines, pair_capacity]
  const int32_t* rows;   // [capacity]
  int64_t capacity;

  // The row in a slot, or -1 if either is out of range.
  int64_t row(int64_t slot) const {
    if (static_cast<uint64_t>(slot) >= static_cast<uint64_t>(capacity)) return -1;
    return static_cast<uint32_t>(rows[slot]) < capacity ? rows[slot] : -1;
  }
};

struct Problem {
  Side source, target;
  const int32_t* counts;  // [taps]
  int64_t taps, pair_capacity;
  int64_t active_targets;
  int64_t groups, group_inputs, group_outputs;
  Dtype dtype;
  int64_t lines = taps;
  const int32_t* starts = nullptr;  // [taps]; where each tap's pairs begin in line `tap % lines`, if not at 0
  const void* weights = nullptr;    // [lines, pair_capacity], in the accumulator's type

  int64_t inputs() const { return groups * group_inputs; }
  int64_t outputs() const { return groups * group_outputs; }
  bool depthwise() const { return group_inputs == 1 && group_outputs == 1; }

  // Where the pairs of `tap` begin and end, counted from the start of `slots`.
  std::pair<int64_t, int64_t> pairs_of(int64_t tap) const {
    const int64_t start = starts ? std::clamp<int64_t>(starts[tap], 0, pair_capacity) : 0;
    const int64_t begin = tap % lines * pair_capacity + start;
    return {begin, begin + std::clamp<int64_t>(counts[tap], 0, pair_capacity - start)};
  }

  // The first of those whose target slot is at least `slot`.
  int64_t first_pair(int64_t tap, int64_t slot) const {
    auto [first, end] = pairs_of(tap);
    for (int64_t size = end - first; size > 0;) {
      int64_t half = size / 2;
      bool before = target.slots[first + half] < slot;
      first += before ? half + 1 : 0;
      size = before ? size - half - 1 : half;
    }
    return first;
  }
};

enum class Finish { kIdentity, kRelu, kHardSwish, kSums };

struct Requantize {
  const int32_t* bias;   // [outputs]
  const float* factors;  // [2, outputs]; from a sum to its real value, and to its code
  Finish finish;
};

using IntegerKernel = void (*)(const Problem&, const int8_t* codes, const int8_t* kernel, const Requantize&, void* out,
                               const Workers&);

struct Kernels {
  // `bias` is float32, or float64 for float64 features, and so is the result of `edge_dots`.
  void (*conv)(const Problem&, const void* features, const void* kernel, const void* bias, void* out, const Workers&);
  void (*kernel_grad)(const Problem&, const void* features, const void* cotangent, void* out, const Workers&);
  void (*edge_dots)(const Problem&, const void* features, const void* kernel, const void* cotangent, void* out,
                    const Workers&);
  // Both multiply their active rows by `gain`. `max_pool` may be given no `winners`.
  void (*max_pool)(const Problem&, const void* features, float gain, void* out, int32_t* winners, const Workers&);
  void (*unpool)(const Problem&, const void* values, const int32_t* winners, float gain, void* out, const Workers&);
  IntegerKernel integer_conv;
};

}  // namespace sparsejax
