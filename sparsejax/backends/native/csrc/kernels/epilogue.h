// Finishes a row of sums, with the arithmetic of _core/epilogue.py.
#pragma once

#include "kernels/activations.h"

namespace sparsejax {
namespace {

// One number for each output channel, laid out as a block's row. All are `absent` if there are no `values`.
template <class T>
Scratch<T> padded_vector(const Problem& p, const void* values, T absent) {
  const PaddedRow<T> row(p, p.outputs());
  Scratch<T> padded(row.stride);
  values ? row.read(static_cast<const T*>(values), padded.data())
         : void(std::fill_n(padded.data(), row.stride, absent));
  return padded;
}

template <class Stored>
class FloatEpilogue {
  using T = Accumulator<Stored>;

 public:
  FloatEpilogue(const Problem& p, const Epilogue& parts, void* out)
      : row_(p, p.outputs()),
        scale_(padded_vector<T>(p, parts.scale, 1)),
        shift_(padded_vector<T>(p, parts.faulty ? nullptr : parts.shift, parts.faulty ? NAN : 0)),
        zeros_(padded_vector<T>(p, nullptr, 0)),
        residual_(static_cast<const Stored*>(parts.residual)),
        activation_(parts.activation),
        only_shifts_(!parts.scale && !parts.residual && activation_ == Activation::kIdentity && !parts.values),
        values_(static_cast<Stored*>(parts.values)),
        out_(static_cast<Stored*>(out)) {}

  // What a row's sums start from. Starting from the shift, where that is all there is, saves a pass.
  const T* start() const { return (only_shifts_ ? shift_ : zeros_).data(); }

  SPARSEJAX_INLINE void finish(T* sums, int64_t row) const {
    const int64_t first = row * row_.groups * row_.group_size;
    if (!only_shifts_) apply(sums, first);
    row_.write(sums, out_ + first);
  }

 private:
  __attribute__((noinline)) void apply(T* sums, int64_t first) const {
    for (int64_t group = 0; group < row_.groups; ++group, first += row_.group_size) {
      for (int64_t i = 0, at = group * row_.group_stride; i < row_.group_size; i += kLanes<T>, at += kLanes<T>) {
        Vector<T> value = load(sums + at) * load(&scale_[at]) + load(&shift_[at]);
        if (residual_) value += load_some(residual_ + first + i, row_.group_size - i);
        if (values_) store_some(values_ + first + i, value, row_.group_size - i);
        if constexpr (std::is_same_v<T, float>) {
          store(sums + at, any_activated(value, activation_));
        } else {
          store(sums + at, activated<T>(value, activation_));
        }
      }
    }
  }

  const PaddedRow<Stored> row_;
  const Scratch<T> scale_, shift_, zeros_;
  const Stored* residual_;
  const Activation activation_;
  const bool only_shifts_;
  Stored *values_, *out_;
};

// Writes int8 codes if there is a scale, and otherwise the int32 totals.
class IntegerEpilogue {
 public:
  IntegerEpilogue(const Problem& p, const Epilogue& parts, void* out)
      : row_(p, p.outputs()),
        shift_(padded_vector<int32_t>(p, parts.shift, 0)),
        scale_(padded_vector<float>(p, parts.scale, 1)),
        gate_scale_(padded_vector<float>(p, parts.gate_scale, 1)),
        activation_(parts.activation),
        codes_(parts.scale),
        out_(static_cast<char*>(out)) {}

  int64_t row_bytes() const { return row_.groups * row_.group_size * (codes_ ? 1 : sizeof(int32_t)); }

  SPARSEJAX_INLINE void finish(int32_t* sums, int64_t row) const {
    const PaddedRow<int8_t> layout = row_;
    const int32_t* shifts = shift_.data();
    const float *scales = scale_.data(), *gate_scales = gate_scale_.data();
    const Activation activation = activation_;
    const bool codes = codes_;
    for (int64_t i = 0; i < layout.stride; i += kLanes<int32_t>) {
      const Integers zero = {}, shift = load(shifts + i);
      const Integers least = INT32_MIN - (shift < 0 ? shift : zero), greatest = INT32_MAX - (shift > 0 ? shift : zero);
      const Integers total = clamped(load(sums + i), least, greatest) + shift;
      store(sums + i,
            codes ? code(__builtin_convertvector(total, Floats), scales + i, gate_scales + i, activation) : total);
    }
    char* to = out_ + row * row_bytes();
    if (codes) return layout.write(sums, reinterpret_cast<int8_t*>(to));
    for (int64_t g = 0; g < layout.groups; ++g) {
      narrow(sums + g * layout.group_stride, reinterpret_cast<int32_t*>(to) + g * layout.group_size, layout.group_size);
    }
  }

 private:
  static SPARSEJAX_INLINE Integers code(Floats total, const float* scale, const float* gate_scale,
                                        Activation activation) {
    const Floats zero = {};
    Floats value = total * load(scale);
    if (activation == Activation::kHardSwish) value = gated<float>(value, total * load(gate_scale));
    value = clamped(value, activation == Activation::kRelu ? zero : zero - 128, zero + 127);
    // Adding the float just under a half, then truncating, rounds half away from zero.
    return __builtin_convertvector(value + (value < 0 ? zero - 0x1.fffffep-2f : zero + 0x1.fffffep-2f), Integers);
  }

  const PaddedRow<int8_t> row_;
  const Scratch<int32_t> shift_;
  const Scratch<float> scale_, gate_scale_;
  const Activation activation_;
  const bool codes_;
  char* out_;
};

}  // namespace
}  // namespace sparsejax
