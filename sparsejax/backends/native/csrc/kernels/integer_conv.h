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

template <class Word>
Scratch<int32_t> pack_codes(const Problem& p, const int8_t* kernel, Panels<int8_t>& panels, const Workers& workers) {
  const int64_t inputs = p.group_inputs, outputs = p.outputs(), depth = panels.depth;
  return pack_taps(p, kernel, panels.tap_size(), panels, workers, [&](const int8_t* matrix, int32_t* to) {
    std::memset(to, 0, panels.tap_size() * sizeof(int32_t));
    panels.for_each_panel([&](int64_t group, int64_t column, int64_t width) {
      const int8_t* from = matrix + group * p.group_outputs + column;
      const int64_t step = round_up(width, kLanes<int32_t>);
      uint32_t* starts = reinterpret_cast<uint32_t*>(to + depth * step);  // unsigned, since sums wrap
      for (int64_t input = 0; input < inputs; ++input, from += outputs) {
        char* words = reinterpret_cast<char*>(to + input / Word::kCodes * step);
        for (int64_t i = 0; i < width; ++i) {
          const typename Word::Weight code = from[i];
          std::memcpy(words + (i * Word::kCodes + input % Word::kCodes) * sizeof code, &code, sizeof code);
        }
        for (int64_t i = 0; Word::kOffset && i < width; ++i) starts[i] -= Word::kOffset * from[i];
      }
      to += (depth + 1) * step;
    });
  });
}

template <class Input>
void convolve_to_integers(const Problem& p, const Input* inputs, const Panels<int8_t>& panels, const Epilogue& parts,
                          void* out, const Workers& workers) {
  const IntegerEpilogue epilogue(p, parts, out);
  IntegerConv<Input>::run(p, inputs, panels, {&epilogue, write_integers, epilogue.row_bytes()}, out, workers);
}

template <class Stored, class Word>
void convolve_to_floats(const Problem& p, const Word* words, const Panels<int8_t>& panels, Epilogue parts, void* out,
                        const Workers& workers) {
  const Scratch<float> ones(p.outputs());
  std::fill_n(ones.data(), p.outputs(), 1);
  if (!parts.scale) parts.scale = ones.data();  // or the epilogue would expect the sums to start from its shift
  const FloatEpilogue<Stored> epilogue(p, parts, out);
  const RowWriter writer{&epilogue, write_floats<Stored>, p.outputs() * static_cast<int64_t>(sizeof(Stored))};
  IntegerConv<Word>::run(p, words, panels, writer, out, workers);
}

template <class Word>
void convolve_staged(Problem p, const StagedCodes<Word>& codes, const int8_t* kernel, Epilogue parts, void* out,
                     const Workers& workers) {
  Panels<int8_t> panels(p, Word::kCodes);
  const Scratch<int32_t> packed = pack_codes<Word>(p, kernel, panels, workers);
  p.source = codes.side();
  parts.faulty |= !codes.all_finite();
  switch (p.dtype) {
    case Dtype::kInt8: return convolve_to_integers(p, codes.words(), panels, parts, out, workers);
    case Dtype::kBfloat16: return convolve_to_floats<Bfloat16>(p, codes.words(), panels, parts, out, workers);
    case Dtype::kFloat16: return convolve_to_floats<Float16>(p, codes.words(), panels, parts, out, workers);
    default: return convolve_to_floats<float>(p, codes.words(), panels, parts, out, workers);
  }
}

void integer_conv(const Problem& p, const void* features, const float* gains, const int8_t* kernel,
                  const Epilogue& parts, void* out, const Workers& workers) {
  if (p.depthwise()) {
    Panels<int8_t> panels(p);
    const Scratch<int32_t> packed = pack_steps(p, kernel, panels, workers);
    return convolve_to_integers(p, static_cast<const int8_t*>(features), panels, parts, out, workers);
  }
  // The sums are exact in either form, so the result does not show which one was taken.
  if (const StagedCodes<RectifiedCodes> codes(p, features, gains, workers); codes.whole()) {
    return convolve_staged(p, codes, kernel, parts, out, workers);
  }
  convolve_staged(p, StagedCodes<AnyCodes>(p, features, gains, workers), kernel, parts, out, workers);
}

}  // namespace
}  // namespace sparsejax
