// The inputs of an int8 convolution as its tiles read them. Each row is converted once, and not for each of its pairs.
#pragma once

#include "isa/codes.h"
#include "kernels/epilogue.h"

namespace sparsejax {
namespace {

template <class Word>
class StagedCodes {
  static constexpr int64_t kTaskRows = 1024;

 public:
  StagedCodes(const Problem& p, const void* features, const float* gains, const Workers& workers)
      : p_(p),
        active_(std::clamp<int64_t>(p.active_sources, 0, p.source.capacity)),
        depth_(ceil_div(p.group_inputs, Word::kCodes)),
        words_(active_ * p.groups * depth_),
        rows_(active_) {
    const int64_t stride = round_up(p.inputs(), 64);
    const Scratch<int8_t> spare(stride * workers.size());
    workers.run(ceil_div(active_, kTaskRows), [&](int64_t task, int64_t worker) {
      if (!whole_) return;
      const int64_t first = task * kTaskRows, end = std::min(first + kTaskRows, active_);
      int8_t* codes = &spare[stride * worker];
      switch (p.dtype) {
        case Dtype::kInt8: return stage(static_cast<const int8_t*>(features), gains, first, end, codes);
        case Dtype::kBfloat16: return stage(static_cast<const Bfloat16*>(features), gains, first, end, codes);
        case Dtype::kFloat16: return stage(static_cast<const Float16*>(features), gains, first, end, codes);
        default: return stage(static_cast<const float*>(features), gains, first, end, codes);
      }
    });
  }

  // The rows are in order of slot, which also keeps a shuffled grid's neighbours together.
  const Word* words() const { return words_.data(); }
  Side side() const { return {p_.source.slots, rows_.data(), active_}; }
  bool all_finite() const { return all_finite_; }
  // False if staging gave up at a code that a `Word` cannot hold.
  bool whole() const { return whole_; }

 private:
  template <class Stored>
  void stage(const Stored* features, const float* gains, int64_t first, int64_t end, int8_t* spare) {
    const int64_t inputs = p_.inputs(), groups = p_.groups, group_inputs = p_.group_inputs, depth = depth_;
    Floats spoiled = {};
    for (int64_t slot = first; slot < end; ++slot) {
      if (const int64_t ahead = p_.source.row(slot + kPrefetchRows); ahead >= 0)
        prefetch(features + ahead * inputs, inputs);
      const int64_t row = p_.source.row(slot);
      rows_[slot] = row < 0 ? -1 : static_cast<int32_t>(slot);
      if (row < 0) continue;
      const int8_t* codes = spare;
      if constexpr (std::is_same_v<Stored, int8_t>) {
        codes = features + row * inputs;
      } else {
        for (int64_t i = 0; i < inputs; i += kLanes<float>) {
          const Floats values = load_some(features + row * inputs + i, inputs - i);
          spoiled += values - values;  // NaN unless they are finite
          store(spare + i, nearest_codes(values * load_some(gains + i, inputs - i)));
        }
      }
      if (!Word::kHoldsNegatives && any_negative(codes, inputs)) return void(whole_ = false);
      Word* words = &words_[slot * groups * depth];
      for (int64_t g = 0; g < groups; ++g) stage_codes(codes + g * group_inputs, words + g * depth, group_inputs);
    }
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      if (spoiled[lane] != 0) all_finite_ = false;
    }
  }

  static SPARSEJAX_INLINE bool any_negative(const int8_t* codes, int64_t size) {
    int8_t signs = 0;
    for (int64_t i = 0; i < size; ++i) signs |= codes[i];
    return signs < 0;
  }

  // Adding 1.5 * 2^23 rounds to the nearest whole number, with ties to even, and leaves it in the low bits.
  static SPARSEJAX_INLINE Integers nearest_codes(Floats values) {
    const Floats zero = {}, magic = zero + 0x1.8p23f;
    const Floats known = values == values ? values : zero;
    return Integers(clamped(known, zero - 127, zero + 127) + magic) - Integers(magic);
  }

  static constexpr int64_t kPrefetchRows = 8;
  const Problem& p_;
  const int64_t active_, depth_;
  const Scratch<Word> words_;
  const Scratch<int32_t> rows_;
  std::atomic<bool> all_finite_{true}, whole_{true};
};

}  // namespace
}  // namespace sparsejax
