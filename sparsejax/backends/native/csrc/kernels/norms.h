// The passes of a norm, as backends/reference/_norms.py defines them. They read active rows only.
#pragma once

#include "kernels/activations.h"
#include "kernels/sample_rows.h"

namespace sparsejax {
namespace {

template <class Stored>
struct Moments {
  using T = Accumulator<Stored>;
  static constexpr int64_t kBatch = 32;  // rows that are read twice, and so must stay in cache

  static void run(const RowProblem& p, const void* features, const Statistics& out, const Workers& workers) {
    const Stretches stretches(p);
    const int64_t stride = round_up(p.channels, kLanes<T>);
    // Each stretch has three rows: an origin near its mean, and the sums of the distances from it and of their squares.
    const Scratch<double> sums(3 * stride * stretches.size());
    const Scratch<int64_t> counts(stretches.size());
    const Scratch<T> spare(3 * stride * workers.size());
    workers.run(stretches.size(), [&](int64_t stretch, int64_t worker) {
      double* own = &sums[3 * stride * stretch];
      counts[stretch] = 0;
      stretches.for_each_batch<kBatch>(stretch, [&](const int64_t* rows, int64_t size) {
        T* batch = &spare[3 * stride * worker];
        measure(static_cast<const Stored*>(features), p.channels, rows, size, batch, stride);
        merge(own, counts[stretch], batch, size, stride);
      });
    });

    const Scratch<double> all(3 * stride);
    for (int64_t sample = 0, stretch = 0; sample < p.samples; ++sample) {
      int64_t count = 0;
      std::fill_n(all.data(), 3 * stride, 0);
      for (; stretch < stretches.size() && stretches.sample(stretch) == sample; ++stretch) {
        if (counts[stretch]) merge(all.data(), count, &sums[3 * stride * stretch], counts[stretch], stride);
      }
      for (int64_t i = 0, at = sample * p.channels; i < p.channels; ++i, ++at) {
        const double rows = std::max<int64_t>(count, 1), offset = p.faulty ? NAN : all[stride + i] / rows;
        const double var = all[2 * stride + i] / rows - offset * offset;
        const T centre = static_cast<T>(all[i] + offset);
        static_cast<T*>(out.centre)[at] = centre;
        static_cast<T*>(out.drift)[at] = static_cast<T>(all[i] - centre + offset);
        static_cast<T*>(out.var)[at] = static_cast<T>(var < 0 ? 0 : var);
        static_cast<T*>(out.size)[at] = static_cast<T>(count);
      }
    }
  }

  __attribute__((noinline)) static void measure(const Stored* features, int64_t channels, const int64_t* rows,
                                                int64_t size, T* sums, int64_t stride) {
    for_each_vector<Stored>(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      // Starting from a row's own value, equal values give their exact mean and no variance.
      const Vector<T> first = load_some(features + rows[0] * channels + i, lanes);
      Vector<T> origin = {}, total = {}, square = {};
      for (int64_t r = 1; r < size; ++r) {
        origin += load_some(features + rows[r] * channels + i, lanes) - first;
        prefetch_after(features + rows[r] * channels + i, kBatch * channels);
      }
      origin = first + origin * (T{1} / size);
      for (int64_t r = 0; r < size; ++r) {
        const Vector<T> distance = load_some(features + rows[r] * channels + i, lanes) - origin;
        total += distance;
        square += distance * distance;
      }
      store(sums + i, origin);
      store(sums + stride + i, total);
      store(sums + 2 * stride + i, square);
    });
  }

  // Adds the sums of `size` more rows, moved to the origin of the first that came.
  template <class Part>
  static void merge(double* __restrict sums, int64_t& count, const Part* __restrict part, int64_t size,
                    int64_t stride) {
    if (!count) std::copy_n(part, 3 * stride, sums);
    const double rows = size;
    for (int64_t i = 0; count && i < stride; ++i) {
      const double moved = part[i] - sums[i], total = part[stride + i];
      sums[stride + i] += total + rows * moved;
      sums[2 * stride + i] += part[2 * stride + i] + moved * (2 * total + rows * moved);
    }
    count += size;
  }
};

// What a norm multiplies and adds after it has taken off the centre, for each sample and channel.
template <class T>
struct Coefficients {
  const Scratch<T> reciprocal_spread, scale, shift;

  Coefficients(const RowProblem& p, const Affine& parts)
      : reciprocal_spread(p.samples * p.channels), scale(p.samples * p.channels), shift(p.samples * p.channels) {
    const auto [centre, drift, var, size] = parts.statistics;
    for (int64_t at = 0; at < p.samples * p.channels; ++at) {
      reciprocal_spread[at] = entry(size, at) > 0 ? 1 / std::sqrt(entry(var, at) + parts.epsilon) : 1;
      scale[at] = reciprocal_spread[at] * (parts.scale ? entry(parts.scale, at % p.channels) : 1);
      shift[at] = (parts.bias ? entry(parts.bias, at % p.channels) : 0) - entry(drift, at) * scale[at];
    }
  }

  static T entry(const void* values, int64_t at) { return static_cast<const T*>(values)[at]; }
};

// An `Affine` in vectors. `at` counts numbers in the arrays of rows, and `own` in those of samples.
template <class Stored>
struct AffineView {
  using T = Accumulator<Stored>;
  const Stored *features, *residual, *result;
  const T *centre, *scale, *shift;
  Activation activation;

  AffineView(const Affine& parts, const Coefficients<T>& coefficients)
      : features(static_cast<const Stored*>(parts.features)),
        residual(static_cast<const Stored*>(parts.residual)),
        result(static_cast<const Stored*>(parts.result)),
        centre(static_cast<const T*>(parts.statistics.centre)),
        scale(coefficients.scale.data()),
        shift(coefficients.shift.data()),
        activation(parts.activation) {}

  SPARSEJAX_INLINE Vector<T> centred(int64_t at, int64_t own, int64_t lanes) const {
    return load_some(features + at, lanes) - load_some(centre + own, lanes);
  }

  SPARSEJAX_INLINE Vector<T> value(Vector<T> centred, int64_t at, int64_t own, int64_t lanes) const {
    const Vector<T> scaled = centred * load_some(scale + own, lanes) + load_some(shift + own, lanes);
    return residual ? scaled + load_some(residual + at, lanes) : scaled;
  }

  SPARSEJAX_INLINE Vector<T> times_slope(Vector<T> change, Vector<T> centred, int64_t at, int64_t own,
                                         int64_t lanes) const {
    if (activation == Activation::kIdentity) return change;
    const Vector<T> input = result ? load_some(result + at, lanes) : value(centred, at, own, lanes);
    return sparsejax::times_slope<T>(change, input, activation);
  }
};

template <class Stored>
struct Normalise {
  using T = Accumulator<Stored>;

  static void run(const RowProblem& p, const Affine& parts, void* out, const Workers& workers) {
    const Coefficients<T> coefficients(p, parts);
    const AffineView<Stored> affine(parts, coefficients);
    write_vectors<Stored>(p, {out}, workers, [=](int64_t at, int64_t own, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      const Vector<T> value = affine.value(affine.centred(at, own, lanes), at, own, lanes);
      store_some(static_cast<Stored*>(out) + at, activated<T>(value, affine.activation), lanes);
    });
  }
};

template <class Stored>
struct RowSlopes {
  using T = Accumulator<Stored>;

  static void run(const RowProblem& p, const Affine& parts, const void* cotangent, const void* of_mean,
                  const void* of_spread, void* for_features, void* for_residual, const Workers& workers) {
    const Coefficients<T> coefficients(p, parts);
    const AffineView<Stored> affine(parts, coefficients);
    // What reaches a row through the statistics is `offset + gain * centred`.
    const Scratch<T> terms(2 * p.samples * p.channels);
    T *offsets = terms.data(), *gains = offsets + p.samples * p.channels;
    for (int64_t at = 0; at < p.samples * p.channels; ++at) {
      const T reciprocal = coefficients.reciprocal_spread[at];
      const T share = reciprocal / std::max<T>(coefficients.entry(parts.statistics.size, at), 1);
      gains[at] = coefficients.entry(of_spread, at) * share * reciprocal;
      offsets[at] =
          coefficients.entry(of_mean, at) * share - coefficients.entry(parts.statistics.drift, at) * gains[at];
    }
    const auto write = [=](int64_t at, int64_t own, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
      const Vector<T> centred = affine.centred(at, own, lanes);
      const Vector<T> given = load_some(static_cast<const Stored*>(cotangent) + at, lanes);
      const Vector<T> slopes = affine.times_slope(given, centred, at, own, lanes);
      const Vector<T> line = load_some(offsets + own, lanes) + load_some(gains + own, lanes) * centred;
      store_some(static_cast<Stored*>(for_features) + at, slopes * load_some(affine.scale + own, lanes) + line, lanes);
      if (for_residual) store_some(static_cast<Stored*>(for_residual) + at, slopes, lanes);
    };
    write_vectors<Stored>(p, {for_features, for_residual}, workers, write);
  }
};

template <class Stored>
struct AffineSlopes {
  using T = Accumulator<Stored>;
  static constexpr int64_t kBatch = 64;  // rows that are summed in the accumulator's type

  static void run(const RowProblem& p, const Affine& parts, const void* cotangent, void* for_bias, void* for_scale,
                  const Workers& workers) {
    const Coefficients<T> coefficients(p, parts);
    const Stretches stretches(p);
    const int64_t stride = round_up(p.channels, kLanes<T>);
    const Scratch<double> sums(2 * stride * stretches.size());
    const Scratch<T> spare(2 * stride * workers.size());
    workers.run(stretches.size(), [&](int64_t stretch, int64_t worker) {
      double* own = &sums[2 * stride * stretch];
      std::fill_n(own, 2 * stride, 0);
      stretches.for_each_batch<kBatch>(stretch, [&](const int64_t* rows, int64_t size) {
        T* batch = &spare[2 * stride * worker];
        add_rows(AffineView<Stored>(parts, coefficients), static_cast<const Stored*>(cotangent), p.channels,
                 stretches.sample(stretch) * p.channels, rows, size, batch, stride);
        for (int64_t i = 0; i < 2 * stride; ++i) own[i] += batch[i];
      });
    });

    const Scratch<double> all(2 * stride);
    for (int64_t sample = 0, stretch = 0; sample < p.samples; ++sample) {
      std::fill_n(all.data(), 2 * stride, p.faulty ? NAN : 0);
      for (; stretch < stretches.size() && stretches.sample(stretch) == sample; ++stretch) {
        for (int64_t i = 0; i < 2 * stride; ++i) all[i] += sums[2 * stride * stretch + i];
      }
      for (int64_t i = 0, at = sample * p.channels; i < p.channels; ++i, ++at) {
        const double weighted = all[stride + i] - coefficients.entry(parts.statistics.drift, at) * all[i];
        static_cast<T*>(for_bias)[at] = static_cast<T>(all[i]);
        static_cast<T*>(for_scale)[at] = static_cast<T>(weighted * coefficients.reciprocal_spread[at]);
      }
    }
  }

  __attribute__((noinline)) static void add_rows(const AffineView<Stored> affine, const Stored* cotangent,
                                                 int64_t channels, int64_t own, const int64_t* rows, int64_t size,
                                                 T* sums, int64_t stride) {
    std::fill_n(sums, 2 * stride, 0);
    for (int64_t r = 0; r < size; ++r) {
      const int64_t at = rows[r] * channels;
      for_each_vector<Stored>(channels, [&](int64_t i, int64_t lanes) SPARSEJAX_INLINE_LAMBDA {
        const Vector<T> centred = affine.centred(at + i, own + i, lanes);
        const Vector<T> slopes =
            affine.times_slope(load_some(cotangent + at + i, lanes), centred, at + i, own + i, lanes);
        store(sums + i, load(sums + i) + slopes);
        store(sums + stride + i, load(sums + stride + i) + slopes * centred);
      });
    }
  }
};

}  // namespace
}  // namespace sparsejax
