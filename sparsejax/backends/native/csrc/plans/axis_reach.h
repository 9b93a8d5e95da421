// The coordinates that a site reaches along one axis, by `fine = stride * coarse - padding + dilation * tap`.
#pragma once

#include <numeric>
#include <vector>

#include "plans/plans.h"
#include "runtime/arithmetic.h"

namespace sparsejax {

// `count` coordinates, from `first` up in equal steps. The first is reached through `tap`.
struct Run {
  int32_t first, count, tap;
};

struct Interval {
  int64_t least, greatest;
};

class AxisReach {
 public:
  // The sites have this axis in `field`, and are coarse if `transposed`. Only coordinates in `wanted` are reached.
  AxisReach(Window::Axis axis, bool transposed, Field field, int64_t sites, Interval wanted)
      : axis_(axis),
        transposed_(transposed),
        field_(field),
        wanted_(wanted),
        divisor_(std::gcd(axis.stride, axis.dilation)),
        period_(axis.stride / divisor_),
        step_(transposed ? axis.dilation : axis.dilation / divisor_),
        inverse_(modular_inverse(axis.dilation / divisor_, period_)) {
    // Division is slow, so an axis whose box is narrower than the sites are many works each run out once.
    for (int64_t i = 0; field.span < sites && i <= field.span; ++i) known_.push_back(from(field.least + i));
  }

  // The most coordinates that one site can reach.
  static int64_t most(Window::Axis axis, bool transposed) {
    return transposed ? axis.size : ceil_div(axis.size, axis.stride / std::gcd(axis.stride, axis.dilation));
  }

  int64_t step() const { return step_; }
  int64_t tap_step() const { return transposed_ ? 1 : -period_; }
  int64_t last(Run run) const { return run.first + (run.count - 1) * step_; }

  Run of(uint64_t key) const {
    const uint64_t offset = field_.offset(key);
    return offset < known_.size() ? known_[offset] : from(field_.least + offset);
  }

 private:
  // Euclid's algorithm, for coprime numbers.
  static int64_t modular_inverse(int64_t number, int64_t modulus) {
    return modulus == 1 ? 0 : modulo((1 - modulus * modular_inverse(modulus % number, number)) / number, modulus);
  }

  __attribute__((noinline)) Run from(int64_t coordinate) const {
    int64_t first = axis_.stride * coordinate - axis_.padding, count = axis_.size, tap = 0;
    if (!transposed_) {
      // The taps that solve the relation are one period apart, and the last gives the least coarse coordinate.
      const int64_t padded = coordinate + axis_.padding, rest = modulo(padded, axis_.stride);
      const int64_t least_tap = rest / divisor_ * inverse_ % period_;
      if (rest % divisor_ || least_tap >= axis_.size) return {};
      count = ceil_div(axis_.size - least_tap, period_);
      tap = least_tap + (count - 1) * period_;
      first = (padded - axis_.dilation * tap) / axis_.stride;
    }
    if (first < wanted_.least) {
      const int64_t skipped = std::min(ceil_div(wanted_.least - first, step_), count);
      first += skipped * step_;
      tap += skipped * tap_step();
      count -= skipped;
    }
    if (!count || first > wanted_.greatest) return {};
    if (first + (count - 1) * step_ > wanted_.greatest) count = (wanted_.greatest - first) / step_ + 1;
    // A run that starts farther out than this is wholly out of range, and stays so.
    constexpr int64_t kFar = kCoordinateLimit + kCoordinateLimit / 2;
    return {static_cast<int32_t>(std::clamp(first, -kFar, kFar)), static_cast<int32_t>(count),
            static_cast<int32_t>(tap)};
  }

  Window::Axis axis_;
  bool transposed_;
  Field field_;
  Interval wanted_;
  int64_t divisor_, period_, step_, inverse_;
  std::vector<Run> known_;
};

}  // namespace sparsejax
