// The convolution kernels' interface. Each instruction set has its own build of them.
#pragma once

// Everything that the kernels take from outside is included here, before a file switches its instruction set
// on. Inline functions that the linker merges across files are then always the baseline version.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "scratch.h"
#include "workers.h"

namespace sparsejax {

enum class Dtype { kFloat32, kFloat64, kBfloat16, kFloat16 };

// One end of the edges. No index in it is trusted.
struct Side {
  const int32_t* slots;  // [taps, pair_capacity]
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

  int64_t inputs() const { return groups * group_inputs; }
  int64_t outputs() const { return groups * group_outputs; }
  bool depthwise() const { return group_inputs == 1 && group_outputs == 1; }

  int64_t end_of(int64_t tap) const { return tap * pair_capacity + std::clamp<int64_t>(counts[tap], 0, pair_capacity); }

  // Where the pairs of `tap` whose target slot is at least `slot` begin, counted from the start of `slots`.
  int64_t first_pair(int64_t tap, int64_t slot) const {
    int64_t first = tap * pair_capacity;
    for (int64_t size = end_of(tap) - first; size > 0;) {
      int64_t half = size / 2;
      bool before = target.slots[first + half] < slot;
      first += before ? half + 1 : 0;
      size = before ? size - half - 1 : half;
    }
    return first;
  }
};

struct Kernels {
  // `bias` is float32, or float64 for float64 features.
  void (*conv)(const Problem&, const void* features, const void* kernel, const void* bias, void* out, const Workers&);
  void (*kernel_grad)(const Problem&, const void* features, const void* cotangent, void* out, const Workers&);
};

enum Isa { kPortable, kAvx2, kAvx512 };

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels, kAvx512Kernels;
#endif

Isa best_isa();
// The kernels for `isa`, or for the best that this CPU has if that is less.
const Kernels& kernels_for(int64_t isa);

}  // namespace sparsejax
