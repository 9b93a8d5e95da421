// The gather-matmul-scatter in floating point, and its derivative for the weights of a neighbour list's edges.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/products.h"

namespace sparsejax {
namespace {

// It reads the features as `Input`s: numbers, or words of them.
template <class Stored, class Input = Stored>
struct Conv : Rowwise<Input, Accumulator<Stored>> {
  using T = Accumulator<Stored>;
  Panels<Stored> panels;
  const FloatEpilogue<Stored>* epilogue;
  const T *first_sums, *edge_weights;
  bool depthwise;

  static void run(const Problem& p, const void* features, const void* kernel, const Epilogue& parts, void* out,
                  const Workers& workers) {
    Panels<Stored> panels(p, kStep<Input>);
    const Scratch<T> packed = pack_steps<Stored, Input>(p, kernel, panels, workers);
    const FloatEpilogue<Stored> epilogue(p, parts, out);
    const int64_t row_bytes = p.outputs() * sizeof(Stored);
    const Conv conv{
        {static_cast<const Input*>(features), panels.inputs, panels.row.stride, panels.spare(), out, row_bytes},
        panels,
        &epilogue,
        epilogue.start(),
        static_cast<const T*>(p.weights),
        p.depthwise()};
    Walk<Conv>(p, conv, workers).run();
  }

  SPARSEJAX_INLINE void start(T* sums, int64_t) const {
    for (int64_t i = 0; i < this->stride; i += kLanes<T>) store(sums + i, load(first_sums + i));
  }

  void add(const Chunk<Input, T>& chunk, T* spare) const {
    const T* scales = edge_weights ? edge_weights + chunk.first : nullptr;
    if constexpr (std::is_same_v<Input, Stored>) {
      if (depthwise) return panels.add_depthwise(chunk, scales);
    }
    panels.add_products(chunk, scales, spare);
  }

  SPARSEJAX_INLINE void finish(T* sums, int64_t row) const { epilogue->finish(sums, row); }
};

// Each pair's `(features[source] @ kernel[tap]) . cotangent[target]`. The block holds the cotangent.
template <class Stored>
struct EdgeDots : Rowwise<Stored, Accumulator<Stored>> {
  using T = Accumulator<Stored>;
  static constexpr int64_t kBatch = 8 * kTileRows;
  Panels<Stored> panels;
  const Stored* cotangent;
  int64_t outputs;

  static void run(const Problem& p, const void* features, const void* kernel, const void* cotangent, void* out,
                  const Workers& workers) {
    Panels<Stored> panels(p);
    const Scratch<T> packed = pack_steps(p, kernel, panels, workers);
    std::fill_n(static_cast<T*>(out), p.pair_capacity, T{});
    const int64_t stride = panels.row.stride, spare = kBatch * stride + panels.spare();
    const EdgeDots dots{{static_cast<const Stored*>(features), p.inputs(), stride, spare, out, 0},
                        panels,
                        static_cast<const Stored*>(cotangent),
                        p.outputs()};
    Walk<EdgeDots>(p, dots, workers).run();
  }

  SPARSEJAX_INLINE void start(T* sums, int64_t row) const {
    panels.row.read(cotangent + std::max<int64_t>(row, 0) * outputs, sums);
  }

  void add(const Chunk<Stored, T>& chunk, T* spare) const {
    const int64_t stride = this->stride;
    T *products[kBatch], *dots = static_cast<T*>(this->out) + chunk.first;
    for (int64_t i = 0; i < kBatch; ++i) products[i] = spare + i * stride;
    for (int64_t first = 0; first < chunk.size; first += kBatch) {
      const int64_t size = std::min(kBatch, chunk.size - first);
      std::memset(spare, 0, size * stride * sizeof(T));
      panels.add_products(Chunk<Stored, T>{chunk.sources + first, products, chunk.tap, 0, size}, nullptr,
                          spare + kBatch * stride);
      for (int64_t i = 0; i < size; ++i) {
        Vector<T> lanes = {};
        for (int64_t j = 0; j < stride; j += kLanes<T>)
          lanes += load(products[i] + j) * load(chunk.targets[first + i] + j);
        T dot = 0;
        for (int lane = 0; lane < kLanes<T>; ++lane) dot += lanes[lane];
        dots[first + i] = dot;
      }
    }
  }

  void finish(const T*, int64_t) const {}
};

}  // namespace
}  // namespace sparsejax
