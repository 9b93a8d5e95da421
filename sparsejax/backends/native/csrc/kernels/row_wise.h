// The layer norm and the activations, as backends/reference/_row_wise.py defines them. They read active rows only.
#pragma once

#include "kernels/activations.h"
#include "kernels/sample_rows.h"

namespace sparsejax {
namespace {

// Adds halves, so that the additions need not wait for each other.
template <int kSize = kLanes<float>>
SPARSEJAX_INLINE float sum_of_lanes(const void* lanes) {
  if constexpr (kSize == 2) {
    float both[2];
    std::memcpy(both, lanes, sizeof both);
    return both[0] + both[1];
  } else {
    typedef float Half __attribute__((vector_size(kSize / 2 * sizeof(float))));
    Half halves[2];
    std::memcpy(halves, lanes, sizeof halves);
    const Half sums = halves[0] + halves[1];
    return sum_of_lanes<kSize / 2>(&sums);
  }
}

// The mean of `term(channel, lanes)` over a row. What a term has after its `lanes` is left out.
template <class Term>
SPARSEJAX_INLINE float row_mean(int64_t channels, Term term) {
  Floats sums = {};
  for_each_vector<float>(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
    float terms[kLanes<float>];
    store(terms, term(i, lanes));
    sums += load_some(terms, lanes);
  });
  return sum_of_lanes(&sums) / channels;
}

// One row, with its mean taken off and divided by its spread.
template <class Stored>
class Standardised {
 public:
  // Measuring from the row's first number, equal numbers give their exact mean, and a large offset costs no digits.
  SPARSEJAX_INLINE Standardised(const Stored* row, int64_t channels, float epsilon)
      : row_(row), origin_(load_some(row, 1)[0]) {
    drift_ = row_mean(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA { return centred(i, lanes); });
    const float var = row_mean(channels, [&](int64_t i, int64_t lanes)
                                             SPARSEJAX_INLINE_LAMBDA { return centred(i, lanes) * centred(i, lanes); });
    reciprocal_spread = 1 / std::sqrt(var + epsilon);
  }

  SPARSEJAX_INLINE Floats operator()(int64_t i, int64_t lanes) const { return centred(i, lanes) * reciprocal_spread; }

  float reciprocal_spread;

 private:
  SPARSEJAX_INLINE Floats centred(int64_t i, int64_t lanes) const {
    return load_some(row_ + i, lanes) - origin_ - drift_;
  }

  const Stored* row_;
  float origin_, drift_ = 0;
};

template <class Stored>
struct LayerNorm {
  static void run(const RowProblem& p, const void* features, const Epilogue& parts, float epsilon, void* out,
                  const Workers& workers) {
    const int64_t channels = p.channels;
    const float *scale = static_cast<const float*>(parts.scale), *shift = static_cast<const float*>(parts.shift);
    const Stored* residual = static_cast<const Stored*>(parts.residual);
    const Activation activation = parts.activation;
    write_rows<Stored>(p, {out}, workers, [=](int64_t row) SPARSEJAX_INLINE_LAMBDA {
      const int64_t at = row * channels;
      const Standardised<Stored> standard(static_cast<const Stored*>(features) + at, channels, epsilon);
      for_each_vector<Stored>(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
        Floats value = standard(i, lanes) * load_some(scale + i, lanes) + load_some(shift + i, lanes);
        if (residual) value += load_some(residual + at + i, lanes);
        store_some(static_cast<Stored*>(out) + at + i, any_activated(value, activation), lanes);
      });
    });
  }
};

template <class Stored>
struct LayerSlopes {
  static constexpr int64_t kBatch = 64;  // rows that are summed in float32

  static void run(const RowProblem& p, const void* features, const float* scale, const void* cotangent, float epsilon,
                  const LayerNormSlopes& out, const Workers& workers) {
    write_idle_rows<Stored>(p, out.features, workers);
    const Stretches stretches(p);
    const int64_t stride = round_up(p.channels, kLanes<float>);
    const Scratch<double> sums(2 * stride * stretches.size());
    const Scratch<float> spare(2 * stride * workers.size());
    workers.run(p.faulty ? 0 : stretches.size(), [&](int64_t stretch, int64_t worker) {
      double* own = &sums[2 * stride * stretch];
      std::fill_n(own, 2 * stride, 0);
      stretches.for_each_batch<kBatch>(stretch, [&](const int64_t* rows, int64_t size) {
        float* batch = &spare[2 * stride * worker];
        std::fill_n(batch, 2 * stride, 0);
        for (int64_t r = 0; r < size; ++r) {
          const int64_t at = rows[r] * p.channels;
          run_row(Standardised<Stored>(static_cast<const Stored*>(features) + at, p.channels, epsilon), scale,
                  static_cast<const Stored*>(cotangent) + at, p.channels, static_cast<Stored*>(out.features) + at,
                  batch, batch + stride);
        }
        for (int64_t i = 0; i < 2 * stride; ++i) own[i] += batch[i];
      });
    });

    std::vector<double> all(2 * stride, p.faulty ? NAN : 0);
    for (int64_t stretch = 0; !p.faulty && stretch < stretches.size(); ++stretch) {
      for (int64_t i = 0; i < 2 * stride; ++i) all[i] += sums[2 * stride * stretch + i];
    }
    std::copy_n(all.data(), p.channels, out.scale);
    std::copy_n(all.data() + stride, p.channels, out.shift);
  }

  SPARSEJAX_INLINE static void run_row(const Standardised<Stored> standard, const float* scale, const Stored* cotangent,
                                       int64_t channels, Stored* for_features, float* for_scale, float* for_shift) {
    const auto scaled = [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      return load_some(cotangent + i, lanes) * load_some(scale + i, lanes);
    };
    const float of_mean = row_mean(channels, scaled);
    const float of_spread = row_mean(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      return scaled(i, lanes) * standard(i, lanes);
    });
    for_each_vector<Stored>(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      const Floats given = load_some(cotangent + i, lanes), value = standard(i, lanes);
      store_some(for_features + i, (scaled(i, lanes) - of_mean - value * of_spread) * standard.reciprocal_spread,
                 lanes);
      store(for_scale + i, load(for_scale + i) + given * value);
      store(for_shift + i, load(for_shift + i) + given);
    });
  }
};

// The activation of each value, or with a `change` that times its slope.
template <class Stored>
struct Activate {
  static void run(const RowProblem& p, const void* values, const void* change, Activation activation, void* out,
                  const Workers& workers) {
    write_vectors<Stored>(p, {out}, workers, [=](int64_t at, int64_t, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      const Floats value = load_some(static_cast<const Stored*>(values) + at, lanes);
      store_some(static_cast<Stored*>(out) + at,
                 change ? times_any_slope(load_some(static_cast<const Stored*>(change) + at, lanes), value, activation)
                        : any_activated(value, activation),
                 lanes);
    });
  }
};

}  // namespace
}  // namespace sparsejax
