// The gather-matmul-scatter on int8 codes, with the arithmetic of backends/_requantize.py.
#pragma once

#include "kernels/products.h"

namespace sparsejax {
namespace {

template <class Numbers>
SPARSEJAX_INLINE Numbers clamped(Numbers value, Numbers least, Numbers greatest) {
  value = value < least ? least : value;
  return value > greatest ? greatest : value;
}

struct IntegerConv : Rowwise<int8_t, int32_t> {
  Panels<int8_t> panels;
  const int32_t* bias;
  const float *to_real, *to_code;
  Finish how;
  bool depthwise;

  SPARSEJAX_INLINE void start(int32_t* sums, int64_t) const {
    for (int64_t i = 0; i < stride; i += kLanes<int32_t>) store(sums + i, Integers{});
  }

  void add(const Chunk<int8_t, int32_t>& chunk, int32_t* staged) const {
    depthwise ? panels.add_depthwise(chunk, nullptr) : panels.add_products(chunk, nullptr, staged);
  }

  SPARSEJAX_INLINE void finish(int32_t* sums, int64_t row) const {
    for (int64_t i = 0; i < stride; i += kLanes<int32_t>) {
      const Integers zero = {}, shift = load(bias + i);
      const Integers least = INT32_MIN - (shift < 0 ? shift : zero), greatest = INT32_MAX - (shift > 0 ? shift : zero);
      const Integers total = clamped(load(sums + i), least, greatest) + shift;
      store(sums + i, how == Finish::kSums ? total : code(__builtin_convertvector(total, Floats), i));
    }
    char* to = static_cast<char*>(out) + row * row_bytes;
    if (how != Finish::kSums) return panels.row.write(sums, reinterpret_cast<int8_t*>(to));
    const auto [groups, size, group_stride, _] = panels.row;
    for (int64_t g = 0; g < groups; ++g)
      narrow(sums + g * group_stride, reinterpret_cast<int32_t*>(to) + g * size, size);
  }

  SPARSEJAX_INLINE Integers code(Floats total, int64_t column) const {
    const Floats zero = {};
    Floats value = total * load(to_code + column);
    if (how == Finish::kHardSwish) {
      value = value * (clamped(total * load(to_real + column), zero - 3, zero + 3) + 3) * (1.0f / 6);
    }
    value = clamped(value, how == Finish::kRelu ? zero : zero - 128, zero + 127);
    // Adding the float just under a half, then truncating, rounds half away from zero.
    return __builtin_convertvector(value + (value < 0 ? zero - 0x1.fffffep-2f : zero + 0x1.fffffep-2f), Integers);
  }
};

Scratch<int32_t> pack_codes(const Problem& p, const int8_t* kernel, Panels<int8_t>& panels) {
  Scratch<int32_t> packed(p.taps * panels.tap_size());
  int32_t* to = panels.weights = packed.data();
  std::memset(to, 0, p.taps * panels.tap_size() * sizeof(int32_t));
  const int64_t inputs = p.group_inputs, outputs = p.outputs(), depth = panels.depth;
  panels.for_each_panel(p, kernel, [&](const int8_t* from, int64_t width) {
    const int64_t step = round_up(width, kLanes<int32_t>);
    int32_t* starts = to + depth * step;
    for (int64_t input = 0; input < inputs; ++input, from += outputs) {
      WeightCode* codes = reinterpret_cast<WeightCode*>(to + input / kCodesInWord * step) + input % kCodesInWord;
      for (int64_t i = 0; i < width; ++i) codes[i * kCodesInWord] = from[i];
      for (int64_t i = 0; kInputOffset && i < width; ++i) starts[i] -= kInputOffset * from[i];
    }
    to = starts + step;
  });
  return packed;
}

void integer_conv(const Problem& p, const int8_t* codes, const int8_t* kernel, const Requantize& requantize, void* out,
                  const Workers& workers) {
  Panels<int8_t> panels(p);
  const int64_t stride = panels.row.stride, outputs = p.outputs();
  const Scratch<int32_t> packed = p.depthwise() ? pack_widened(p, kernel, panels) : pack_codes(p, kernel, panels);
  const Scratch<int32_t> bias(stride);
  const Scratch<float> factors(2 * stride);
  PaddedRow<int32_t>(p, outputs).read(requantize.bias, bias.data());
  for (int i = 0; i < 2; ++i) PaddedRow<float>(p, outputs).read(requantize.factors + i * outputs, &factors[i * stride]);
  const int64_t row_bytes = outputs * (requantize.finish == Finish::kSums ? sizeof(int32_t) : 1);
  const IntegerConv conv{{codes, p.inputs(), stride, panels.spare(), out, row_bytes},
                         panels,
                         bias.data(),
                         &factors[0],
                         &factors[stride],
                         requantize.finish,
                         p.depthwise()};
  Walk<IntegerConv>(p, conv, workers).run();
}

}  // namespace
}  // namespace sparsejax
