// The gather-matmul-scatter on int8 codes.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/products.h"
#include "kernels/staged_codes.h"

namespace sparsejax {
namespace {

// Writes a row of integer sums, with whichever epilogue.
struct RowWriter {
  const void* epilogue;
  void (*write)(const void* epilogue, int32_t* sums, int64_t stride, int64_t row);
  int64_t row_bytes;
};

// A depthwise convolution reads the codes as they are, and any other reads `StagedCodes`.
template <class Input>
struct IntegerConv : Rowwise<Input, int32_t> {
  Panels<int8_t> panels;
  RowWriter writer;

  static void run(const Problem& p, const Input* inputs, const Panels<int8_t>& panels, RowWriter writer, void* out,
                  const Workers& workers) {
    const IntegerConv conv{{inputs, panels.inputs, panels.row.stride, 0, out, writer.row_bytes}, panels, writer};
    Walk<IntegerConv>(p, conv, workers).run();
  }

  SPARSEJAX_INLINE void start(int32_t* sums, int64_t) const {
    for (int64_t i = 0; i < this->stride; i += kLanes<int32_t>) store(sums + i, Integers{});
  }

  void add(const Chunk<Input, int32_t>& chunk, int32_t* spare) const {
    if constexpr (std::is_same_v<Input, int8_t>) {
      panels.add_depthwise(chunk, nullptr);
    } else {
      panels.add_products(chunk, nullptr, spare);
    }
  }

  SPARSEJAX_INLINE void finish(int32_t* sums, int64_t row) const {
    writer.write(writer.epilogue, sums, this->stride, row);
  }
};

void write_integers(const void* epilogue, int32_t* sums, int64_t, int64_t row) {
  static_cast<const IntegerEpilogue*>(epilogue)->finish(sums, row);
}

template <class Stored>
void write_floats(const void* epilogue, int32_t* sums, int64_t stride, int64_t row) {
  float* floats = reinterpret_cast<float*>(sums);  // `load` and `store` copy bytes, so the two may share memory
  for (int64_t i = 0; i < stride; i += kLanes<float>)
    store(floats + i, __builtin_convertvector(load(sums + i), Floats));
  static_cast<const FloatEpilogue<Stored>*>(epilogue)->finish(floats, row);
}

Scratch<int32_t> pack_codes(const Problem& p, const int8_t* kernel, Panels<int8_t>& panels, const Workers& workers) {
  const int64_t inputs = p.group_inputs, outputs = p.outputs(), depth = panels.depth;
  return pack_taps(p, kernel, panels.tap_size(), panels, workers, [&](const int8_t* matrix, int32_t* to) {
    std::memset(to, 0, panels.tap_size() * sizeof(int32_t));
    panels.for_each_panel([&](int64_t group, int64_t column, int64_t width) {
      const int8_t* from = matrix + group * p.group_outputs + column;
      const int64_t step = round_up(width, kLanes<int32_t>);
      uint32_t* starts = reinterpret_cast<uint32_t*>(to + depth * step);  // unsigned, since sums wrap
      for (int64_t input = 0; input < inputs; ++input, from += outputs) {
        WeightCode* codes = reinterpret_cast<WeightCode*>(to + input / kCodesInWord * step) + input % kCodesInWord;
        for (int64_t i = 0; i < width; ++i) codes[i * kCodesInWord] = from[i];
        for (int64_t i = 0; kInputOffset && i < width; ++i) starts[i] -= kInputOffset * from[i];
      }
      to += (depth + 1) * step;
    });
  });
}

template <class Stored>
void convolve_to_floats(const Problem& p, const int32_t* words, const Panels<int8_t>& panels, Epilogue parts, void* out,
                        const Workers& workers) {
  const Scratch<float> ones(p.outputs());
  std::fill_n(ones.data(), p.outputs(), 1);
  if (!parts.scale) parts.scale = ones.data();  // or the epilogue would expect the sums to start from its shift
  const FloatEpilogue<Stored> epilogue(p, parts, out);
  const RowWriter writer{&epilogue, write_floats<Stored>, p.outputs() * static_cast<int64_t>(sizeof(Stored))};
  IntegerConv<int32_t>::run(p, words, panels, writer, out, workers);
}

void integer_conv(const Problem& given, const void* features, const float* gains, const int8_t* kernel,
                  const Epilogue& given_parts, void* out, const Workers& workers) {
  Panels<int8_t> panels(given);
  const Scratch<int32_t> packed =
      given.depthwise() ? pack_widened(given, kernel, panels, workers) : pack_codes(given, kernel, panels, workers);
  const IntegerEpilogue epilogue(given, gains ? Epilogue{} : given_parts, out);
  const RowWriter integers{&epilogue, write_integers, epilogue.row_bytes()};
  if (given.depthwise()) {
    return IntegerConv<int8_t>::run(given, static_cast<const int8_t*>(features), panels, integers, out, workers);
  }
  const StagedCodes codes(given, features, gains, workers);
  Problem p = given;
  Epilogue parts = given_parts;
  p.source = codes.side();
  parts.faulty |= !codes.all_finite();
  switch (p.dtype) {
    case Dtype::kInt8: return IntegerConv<int32_t>::run(p, codes.words(), panels, integers, out, workers);
    case Dtype::kBfloat16: return convolve_to_floats<Bfloat16>(p, codes.words(), panels, parts, out, workers);
    case Dtype::kFloat16: return convolve_to_floats<Float16>(p, codes.words(), panels, parts, out, workers);
    default: return convolve_to_floats<float>(p, codes.words(), panels, parts, out, workers);
  }
}

}  // namespace
}  // namespace sparsejax
