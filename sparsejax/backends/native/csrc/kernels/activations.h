// The activations of _core/epilogue.py, and their slopes.
#pragma once

#include "kernels/exponential.h"
#include "kernels/vector.h"

namespace sparsejax {
namespace {

template <class Numbers>
SPARSEJAX_INLINE Numbers clamped(Numbers value, Numbers least, Numbers greatest) {
  value = value < least ? least : value;
  return value > greatest ? greatest : value;
}

template <class T>
SPARSEJAX_INLINE Vector<T> gated(Vector<T> value, Vector<T> gate) {
  const Vector<T> zero = {};
  return value * (clamped(gate, zero - 3, zero + 3) + 3) * (T{1} / 6);
}

// These two take the activations up to `kLastPiecewise`.
template <class T>
SPARSEJAX_INLINE Vector<T> activated(Vector<T> value, Activation activation) {
  if (activation == Activation::kRelu) return value <= 0 ? Vector<T>{} : value;
  return activation == Activation::kHardSwish ? gated<T>(value, value) : value;
}

template <class T>
SPARSEJAX_INLINE Vector<T> times_slope(Vector<T> change, Vector<T> value, Activation activation) {
  const Vector<T> zero = {};
  if (activation == Activation::kIdentity) return change;
  if (activation == Activation::kRelu) return value <= 0 ? zero : change;
  return change * (value <= -3 ? zero : value >= 3 ? zero + 1 : value * (T{1} / 3) + T{0.5});
}

// Each of the others is its input times a gate that rises from 0 to 1.
struct Gate {
  Floats value, slope;
};

SPARSEJAX_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

SPARSEJAX_INLINE Gate logistic(Floats x, Floats slope_of_x) {
  const Floats small = power_of_two(magnitude(x) * -kLog2OfE), upper = 1 / (1 + small), lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper * slope_of_x};
}

// The standard normal distribution.
SPARSEJAX_INLINE Gate normal(Floats x) {
  // The logarithm of its tail, fitted up to 7 so that the tail is within 3e-8. From there it keeps falling.
  const Floats tail =
      power_of_two(polynomial(magnitude(x), -1.60824777e-6f, 2.55053819e-5f, -1.2467218e-4f, -2.73340236e-4f,
                              7.22322427e-3f, -5.25919385e-2f, -0.459182322f, -1.15110743f, -1.0f));
  return {x < 0 ? tail : 1 - tail, power_of_two(x * x * (-kLog2OfE / 2)) * 0.39894228f};
}

SPARSEJAX_INLINE Gate gate_of(Floats x, Activation activation) {
  if (activation == Activation::kExactGelu) return normal(x);
  if (activation == Activation::kSilu) return logistic(x, Floats{} + 1);
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // the first is 2 * sqrt(2 / pi)
  return logistic(x * (x * x * kCubic + kLinear), x * x * (3 * kCubic) + kLinear);
}

// These two take any activation, in float32.
SPARSEJAX_INLINE Floats any_activated(Floats value, Activation activation) {
  return activation <= kLastPiecewise ? activated<float>(value, activation) : value * gate_of(value, activation).value;
}

SPARSEJAX_INLINE Floats times_any_slope(Floats change, Floats value, Activation activation) {
  if (activation <= kLastPiecewise) return times_slope<float>(change, value, activation);
  const Gate gate = gate_of(value, activation);
  return change * (gate.value + value * gate.slope);
}

}  // namespace
}  // namespace sparsejax
