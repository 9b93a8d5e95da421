// The gather-matmul-scatter on int8 codes.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/products.h"

namespace sparsejax {
namespace {

struct IntegerConv : Rowwise<int8_t, int32_t> {
  Panels<int8_t> panels;
  const IntegerEpilogue* epilogue;
  bool depthwise;

  SPARSEJAX_INLINE void start(int32_t* sums, int64_t) const {
    for (int64_t i = 0; i < stride; i += kLanes<int32_t>) store(sums + i, Integers{});
  }

  void add(const Chunk<int8_t, int32_t>& chunk, int32_t* staged) const {
    depthwise ? panels.add_depthwise(chunk, nullptr) : panels.add_products(chunk, nullptr, staged);
  }

  SPARSEJAX_INLINE void finish(int32_t* sums, int64_t row) const { epilogue->finish(sums, row); }
};

Scratch<int32_t> pack_codes(const Problem& p, const int8_t* kernel, Panels<int8_t>& panels) {
  Scratch<int32_t> packed(p.taps * panels.tap_size());
  int32_t* to = panels.weights = packed.data();
  std::memset(to, 0, p.taps * panels.tap_size() * sizeof(int32_t));
  const int64_t inputs = p.group_inputs, outputs = p.outputs(), depth = panels.depth;
  panels.for_each_panel(p, kernel, [&](const int8_t* from, int64_t width) {
    const int64_t step = round_up(width, kLanes<int32_t>);
    uint32_t* starts = reinterpret_cast<uint32_t*>(to + depth * step);  // unsigned, since sums wrap
    for (int64_t input = 0; input < inputs; ++input, from += outputs) {
      WeightCode* codes = reinterpret_cast<WeightCode*>(to + input / kCodesInWord * step) + input % kCodesInWord;
      for (int64_t i = 0; i < width; ++i) codes[i * kCodesInWord] = from[i];
      for (int64_t i = 0; kInputOffset && i < width; ++i) starts[i] -= kInputOffset * from[i];
    }
    to += (depth + 1) * step;
  });
  return packed;
}

void integer_conv(const Problem& p, const int8_t* codes, const int8_t* kernel, const Epilogue& parts, void* out,
                  const Workers& workers) {
  Panels<int8_t> panels(p);
  const Scratch<int32_t> packed = p.depthwise() ? pack_widened(p, kernel, panels) : pack_codes(p, kernel, panels);
  const IntegerEpilogue epilogue(p, parts, out);
  const IntegerConv conv{{codes, p.inputs(), panels.row.stride, panels.spare(), out, epilogue.row_bytes()},
                         panels,
                         &epilogue,
                         p.depthwise()};
  Walk<IntegerConv>(p, conv, workers).run();
}

}  // namespace
}  // namespace sparsejax
