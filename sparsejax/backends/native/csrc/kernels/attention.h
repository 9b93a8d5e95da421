// Attention and its slopes, by the three passes of _core/attention_passes.py.
#pragma once

#include "kernels/attention_blocks.h"
#include "kernels/distinct_rows.h"

namespace sparsejax {
namespace {

// One task: a head of a block of slots, and its way through the slots that they see.
template <class Stored>
class HeadBlock {
 public:
  HeadBlock(const BandProblem& p, int64_t first_slot, int64_t head, float* scratch)
      : p_(p), head_(head), stride_(round_up(p.depth, kFloatLanes)), free_(scratch) {
    for (int64_t i = 0; i < kOwnSlots; ++i) {
      const int64_t slot = first_slot + i;
      rows_[i] = p.order.row(slot);
      first_[i] = rows_[i] < 0 ? 0 : std::max(p.first[slot], 0);
      end_[i] = rows_[i] < 0 ? 0 : std::min<int64_t>(p.end[slot], p.order.capacity);
      if (!is_active(i)) continue;
      seen_ = {std::min<int64_t>(seen_.first, first_[i]), std::max<int64_t>(seen_.second, end_[i])};
      shared_ = {std::max<int64_t>(shared_.first, first_[i]), std::min<int64_t>(shared_.second, end_[i])};
    }
    line_ = take(stride_);
  }

  // Enough for the pass that takes most.
  static int64_t scratch_size(const BandProblem& p) {
    const int64_t stride = round_up(p.depth, kFloatLanes);
    return stride + (4 * stride + 2 * kOtherSlots + 2) * kOwnSlots + 2 * kOtherSlots * stride;
  }

  // These give zeros.
  Columns for_channels() { return {take(stride_ * kOwnSlots)}; }
  Columns for_scores() { return {take(kOtherSlots * kOwnSlots)}; }
  Columns for_numbers() { return {take(kOwnSlots)}; }
  Rows for_others() { return {take(kOtherSlots * stride_), stride_}; }

  Columns own_channels(const void* array, float factor = 1) {
    const Columns to = for_channels();
    for (int64_t i = 0; i < kOwnSlots; ++i) {
      if (!is_active(i)) continue;
      widen(static_cast<const Stored*>(array) + place(rows_[i]) * p_.depth, line_, p_.depth);
      for (int64_t d = 0; d < p_.depth; ++d) to.row(d)[i] = line_[d] * factor;
    }
    return to;
  }

  Columns own_numbers(const float* array) {
    const Columns to = for_numbers();
    for (int64_t i = 0; i < kOwnSlots; ++i) to.data[i] = is_active(i) ? array[place(rows_[i])] : 0;
    return to;
  }

  // `factor(i)` scales own slot `i`.
  template <class Factor>
  void write_channels(Columns from, Factor factor, void* array) const {
    for (int64_t i = 0; i < kOwnSlots; ++i) {
      if (rows_[i] < 0) continue;
      const float scale = factor(i);
      for (int64_t d = 0; d < p_.depth; ++d) line_[d] = is_active(i) ? from.row(d)[i] * scale : 0;
      narrow(line_, static_cast<Stored*>(array) + place(rows_[i]) * p_.depth, p_.depth);
    }
  }

  template <class Number>
  void write_numbers(Number number, float* array) const {
    for (int64_t i = 0; i < kOwnSlots; ++i) {
      if (rows_[i] >= 0) array[place(rows_[i])] = is_active(i) ? number(i) : 0;
    }
  }

  // Moves on to the next block of other slots, if there is one.
  bool advance() {
    begin_ = std::max(begin_ + others_, seen_.first);
    others_ = std::min(kOtherSlots, seen_.second - begin_);
    return others_ > 0;
  }

  int64_t others() const { return others_; }

  void read_others(const void* array, Rows to, float factor = 1) const {
    for (int64_t j = 0; j < others_; ++j) {
      const int64_t row = p_.order.row(begin_ + j);
      for (int64_t d = 0; d < p_.depth; d += kFloatLanes) {
        const Stored* from = static_cast<const Stored*>(array) + place(std::max<int64_t>(row, 0)) * p_.depth + d;
        store(to.row(j) + d, load_some(from, p_.depth - d) * factor);
      }
    }
  }

  float other_number(const float* array, int64_t j) const {
    return array[place(std::max<int64_t>(p_.order.row(begin_ + j), 0))];
  }

  void dots(Rows other, Columns own, Columns out) const {
    combine_columns<false>(out, others_, other.data, other.stride, 1, own, p_.depth);
  }

  void fill_unseen(Columns scores, float filler) const {
    for (int64_t j = 0; j < others_; ++j) {
      if (all_see(j)) continue;
      const int32_t slot = static_cast<int32_t>(begin_ + j);
      for (int64_t v = 0; v < kOwnVectors; ++v) {
        const Integers seen = (load(first_ + v * kFloatLanes) <= slot) & (load(end_ + v * kFloatLanes) > slot);
        scores.set(j, v, seen ? scores.get(j, v) : Floats{} + filler);
      }
    }
  }

  // Adds the other rows to `sums`, by their weights. One that is not finite spoils only the slots that see it.
  void mix(Columns weights, Rows other, Columns sums) const {
    for (int64_t j = 0; j < others_; ++j) {
      if (all_see(j) || is_finite(other.row(j))) continue;
      std::fill_n(other.row(j), stride_, 0.0f);
      std::fill_n(weights.row(j), kOwnSlots, NAN);
    }
    fill_unseen(weights, 0);
    combine_columns<true>(sums, p_.depth, other.data, 1, other.stride, weights, others_);
  }

 private:
  bool is_active(int64_t i) const { return first_[i] < end_[i]; }
  bool all_see(int64_t j) const { return begin_ + j >= shared_.first && begin_ + j < shared_.second; }
  int64_t place(int64_t row) const { return row * p_.heads + head_; }

  bool is_finite(const float* row) const {
    Floats zeros = {};
    for (int64_t d = 0; d < stride_; d += kFloatLanes) zeros += load(row + d) * 0.0f;
    const Integers spoiled = zeros != zeros, none = {};
    return !std::memcmp(&spoiled, &none, sizeof none);
  }

  float* take(int64_t size) { return std::exchange(free_, std::fill_n(free_, size, 0.0f)); }

  const BandProblem& p_;
  const int64_t head_, stride_;
  float *free_, *line_;
  int64_t rows_[kOwnSlots];
  int32_t first_[kOwnSlots], end_[kOwnSlots];
  // The slots that any active one sees, and those that all of them do.
  std::pair<int64_t, int64_t> seen_{INT32_MAX, 0}, shared_{0, INT32_MAX};
  int64_t begin_ = 0, others_ = 0;
};

// Calls `pass(block)` for each head of each block. Results must be cleared first unless each row has a slot.
template <class Stored, class Pass>
void walk_band(BandProblem p, const Workers& workers, std::initializer_list<std::pair<void*, int64_t>> bytes_per_head,
               Pass pass) {
  std::vector<int32_t> distinct;
  if (!has_each_row_once(p.order)) {
    distinct = distinct_rows(p.order);
    p.order.rows = distinct.data();
    for (auto [result, bytes] : bytes_per_head) std::memset(result, 0, p.order.capacity * p.heads * bytes);
  }
  const int64_t blocks = ceil_div(p.order.capacity, kOwnSlots), size = HeadBlock<Stored>::scratch_size(p);
  const Scratch<float> scratch(workers.size() * size);
  // The blocks of a head follow each other, since they read the same keys.
  workers.run(p.heads * blocks, [&](int64_t task, int64_t worker) {
    HeadBlock<Stored> block(p, task % blocks * kOwnSlots, task / blocks, scratch.data() + worker * size);
    pass(block);
  });
}

// Turns scores into weights below the new `peak`, and shrinks the earlier sums to match.
void grow_softmax(Columns scores, int64_t others, Columns peak, Columns total, Columns sums, int64_t depth) {
  for (int64_t at = 0; at < kOwnVectors; at += kTileVectors) {
    Floats top[kTileVectors], added[kTileVectors] = {};
    for (int v = 0; v < kTileVectors; ++v) top[v] = peak.get(0, at + v);
    for (int64_t j = 0; j < others; ++j) {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) top[v] = top[v] > scores.get(j, at + v) ? top[v] : scores.get(j, at + v);
    }
    for (int64_t j = 0; j < others; ++j) {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats weight = exponential(scores.get(j, at + v) - top[v]);
        scores.set(j, at + v, weight);
        added[v] += weight;
      }
    }
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats shrink = exponential(peak.get(0, at + v) - top[v]);
      peak.set(0, at + v, top[v]);
      total.set(0, at + v, total.get(0, at + v) * shrink + added[v]);
      for (int64_t d = 0; d < depth; ++d) sums.set(d, at + v, sums.get(d, at + v) * shrink);
    }
  }
}

// One vector of scores becomes weights, and the slopes of those weights become the scores' own.
SPARSEJAX_INLINE void slopes_of_scores(Columns scores, Columns slopes, int64_t j, int64_t v, Floats log_total,
                                       Floats mean) {
  const Floats weight = exponential(scores.get(j, v) - log_total);
  scores.set(j, v, weight);
  slopes.set(j, v, weight * (slopes.get(j, v) - mean));
}

template <class Stored>
struct Attend {
  static void run(const BandProblem& p, const Heads& in, void* out, float* log_total, const Workers& workers) {
    const int64_t bytes = p.depth * sizeof(Stored);
    walk_band<Stored>(p, workers, {{out, bytes}, {log_total, sizeof(float)}}, [&](HeadBlock<Stored>& block) {
      const Columns query = block.own_channels(in.query, p.scale), sums = block.for_channels();
      const Columns scores = block.for_scores(), peak = block.for_numbers(), total = block.for_numbers();
      const Rows key = block.for_others(), value = block.for_others();
      std::fill_n(peak.data, kOwnSlots, -FLT_MAX);  // finite, for the slots that see nothing in a block
      while (block.advance()) {
        block.read_others(in.key, key);
        block.read_others(in.value, value);
        block.dots(key, query, scores);
        block.fill_unseen(scores, -INFINITY);
        grow_softmax(scores, block.others(), peak, total, sums, p.depth);
        block.mix(scores, value, sums);
      }
      block.write_channels(sums, [&](int64_t i) { return 1 / total.data[i]; }, out);
      block.write_numbers([&](int64_t i) { return peak.data[i] + std::log(total.data[i]); }, log_total);
    });
  }
};

// Both passes scale the query as `Attend` does, and so find the very same scores.
template <class Stored>
struct QuerySlopes {
  static void run(const BandProblem& p, const Heads& in, const AttentionSlope& slope, void* for_query,
                  const Workers& workers) {
    walk_band<Stored>(p, workers, {{for_query, p.depth * sizeof(Stored)}}, [&](HeadBlock<Stored>& block) {
      const Columns query = block.own_channels(in.query, p.scale), cotangent = block.own_channels(slope.cotangent);
      const Columns log_total = block.own_numbers(slope.log_total), mean = block.own_numbers(slope.mean);
      const Columns sums = block.for_channels(), scores = block.for_scores(), slopes = block.for_scores();
      const Rows key = block.for_others(), value = block.for_others();
      while (block.advance()) {
        block.read_others(in.key, key);
        block.read_others(in.value, value);
        block.dots(key, query, scores);
        block.dots(value, cotangent, slopes);
        for (int64_t j = 0; j < block.others(); ++j) {
          for (int v = 0; v < kOwnVectors; ++v)
            slopes_of_scores(scores, slopes, j, v, log_total.get(0, v), mean.get(0, v));
        }
        block.mix(slopes, key, sums);
      }
      block.write_channels(sums, [&](int64_t) { return p.scale; }, for_query);
    });
  }
};

// `p` is the transposed band.
template <class Stored>
struct KeySlopes {
  static void run(const BandProblem& p, const Heads& in, const AttentionSlope& slope, void* for_key, void* for_value,
                  const Workers& workers) {
    const int64_t bytes = p.depth * sizeof(Stored);
    walk_band<Stored>(p, workers, {{for_key, bytes}, {for_value, bytes}}, [&](HeadBlock<Stored>& block) {
      const Columns key = block.own_channels(in.key), value = block.own_channels(in.value);
      const Columns key_sums = block.for_channels(), value_sums = block.for_channels();
      const Columns scores = block.for_scores(), slopes = block.for_scores();
      const Rows query = block.for_others(), cotangent = block.for_others();
      while (block.advance()) {
        block.read_others(in.query, query, p.scale);
        block.read_others(slope.cotangent, cotangent);
        block.dots(query, key, scores);
        block.dots(cotangent, value, slopes);
        for (int64_t j = 0; j < block.others(); ++j) {
          const Floats log_total = Floats{} + block.other_number(slope.log_total, j);
          const Floats mean = Floats{} + block.other_number(slope.mean, j);
          for (int v = 0; v < kOwnVectors; ++v) slopes_of_scores(scores, slopes, j, v, log_total, mean);
        }
        block.mix(slopes, query, key_sums);
        block.mix(scores, cotangent, value_sums);
      }
      block.write_channels(key_sums, [](int64_t) { return 1.0f; }, for_key);
      block.write_channels(value_sums, [](int64_t) { return 1.0f; }, for_value);
    });
  }
};

}  // namespace
}  // namespace sparsejax
