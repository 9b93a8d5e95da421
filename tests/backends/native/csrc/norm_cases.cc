// The norms' kernels against sums taken a number at a time.
#include <cmath>

#include "numbers.h"

namespace sparsejax {
namespace {

// Rows of several samples in any order, with padding among them and after them.
struct Batch {
  std::vector<uint8_t> mask;
  Integers batch;
  RowProblem p;

  Batch(int64_t used, int64_t padding, int64_t channels, int64_t samples, Dtype dtype)
      : mask(used + padding), batch(used + padding) {
    for (int64_t row = 0; row < used; ++row) mask[row] = draw(0, 4) > 0;
    for (int32_t& sample : batch) sample = draw(-1, samples);
    p = {mask.data(), samples > 1 ? batch.data() : nullptr, used + padding, channels, samples, dtype, false};
  }

  Dtype wide() const { return p.dtype == Dtype::kFloat64 ? p.dtype : Dtype::kFloat32; }
  Numbers for_rows(bool random) const { return Numbers(p.dtype, p.capacity * p.channels, random); }
  Numbers for_samples(bool random) const { return Numbers(wide(), p.samples * p.channels, random); }

  // Calls `visit(at, own)` with each active number's place among the rows, and its channel's among the samples.
  template <class Visit>
  void for_each_number(Visit visit) const {
    for (int64_t row = 0; row < p.capacity; ++row) {
      const int64_t sample = std::min<int64_t>(std::max(batch[row], 0), p.samples - 1);
      for (int64_t i = 0; mask[row] && i < p.channels; ++i) visit(row * p.channels + i, sample * p.channels + i);
    }
  }
};

double read(const Numbers& numbers, int64_t at) {
  const void* bytes = numbers.bytes.data();
  return numbers.dtype == Dtype::kFloat64 ? static_cast<const double*>(bytes)[at]
                                          : static_cast<const float*>(bytes)[at];
}

void measure(const Kernels& kernels, const Batch& rows) {
  ++cases;
  const Numbers x = rows.for_rows(true), zeros = rows.for_samples(false);
  std::vector<double> counts = zeros.values, totals = counts, squares = counts;
  rows.for_each_number([&](int64_t at, int64_t own) {
    counts[own] += 1;
    totals[own] += x.values[at];
    squares[own] += x.values[at] * x.values[at];
  });

  Threads threads(1 + cases % 4);
  Numbers centre = rows.for_samples(true), drift = centre, var = centre, count = centre;
  kernels.moments(rows.p, x.bytes.data(),
                  {centre.bytes.data(), drift.bytes.data(), var.bytes.data(), count.bytes.data()}, threads.workers);
  for (size_t own = 0; own < counts.size(); ++own) {
    const double size = std::max(counts[own], 1.0), mean = totals[own] / size;
    expect(read(count, own) == counts[own], "the count");
    expect(std::abs(read(centre, own) + read(drift, own) - mean) < 1e-6, "the mean");
    expect(std::abs(read(var, own) - (squares[own] / size - mean * mean)) < 1e-6, "the variance");
  }
}

void normalise_and_back(const Kernels& kernels, const Batch& rows) {
  ++cases;
  const Numbers x = rows.for_rows(true), residual = rows.for_rows(true), g = rows.for_rows(true);
  const Numbers scale(rows.wide(), rows.p.channels, true), bias(rows.wide(), rows.p.channels, true);
  const Numbers of_mean = rows.for_samples(true), of_spread = rows.for_samples(true);
  // With an epsilon of 3, these statistics make every factor a power of two.
  Numbers centre = rows.for_samples(true), drift = rows.for_samples(true), var = centre, size = centre;
  for (Numbers* ones : {&var, &size}) std::fill(ones->values.begin(), ones->values.end(), 1), ones->encode();
  Numbers out = rows.for_rows(false), for_x = out, for_residual = out;
  Numbers for_bias = rows.for_samples(false), for_scale = for_bias;
  rows.for_each_number([&](int64_t at, int64_t own) {
    const int64_t channel = at % rows.p.channels;
    const double standard = (x.values[at] - centre.values[own] - drift.values[own]) / 2;
    const double value = standard * scale.values[channel] + bias.values[channel] + residual.values[at];
    const double slope = value > 0 ? g.values[at] : 0;
    out.values[at] = value > 0 ? value : 0;
    for_x.values[at] = (slope * scale.values[channel] + of_mean.values[own] + of_spread.values[own] * standard) / 2;
    for_residual.values[at] = slope;
    for_bias.values[own] += slope;
    for_scale.values[own] += slope * standard;
  });
  for (Numbers* expected : {&out, &for_x, &for_residual, &for_bias, &for_scale}) expected->encode();

  Threads threads(1 + cases % 4);
  std::vector<char> first(x.bytes.size(), 1), second = first, biases(centre.bytes.size(), 1), scales = biases;
  const Statistics statistics{centre.bytes.data(), drift.bytes.data(), var.bytes.data(), size.bytes.data()};
  Affine affine{x.bytes.data(),        statistics, scale.bytes.data(), bias.bytes.data(),
                residual.bytes.data(), nullptr,    Activation::kRelu,  3};
  kernels.normalise(rows.p, affine, first.data(), threads.workers);
  expect(first == out.bytes, "the norm");
  if (cases % 4 < 2) std::swap(affine.residual = out.bytes.data(), affine.result);
  kernels.affine_slopes(rows.p, affine, g.bytes.data(), biases.data(), scales.data(), threads.workers);
  expect(biases == for_bias.bytes && scales == for_scale.bytes, "the slopes of the bias and the scale");
  kernels.row_slopes(rows.p, affine, g.bytes.data(), of_mean.bytes.data(), of_spread.bytes.data(), first.data(),
                     second.data(), threads.workers);
  expect(first == for_x.bytes && second == for_residual.bytes, "the slopes of the rows");
}

void run_both(const Kernels& kernels, const Batch& rows) {
  measure(kernels, rows);
  normalise_and_back(kernels, rows);
}

}  // namespace

void run_norm_cases(const Kernels& kernels) {
  for (int64_t samples : {1, 3}) {
    for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64, Dtype::kBfloat16, Dtype::kFloat16}) {
      for (auto [used, padding] : {std::pair{0, 1}, {1, 0}, {0, 17}, {33, 9}, {70, 0}}) {
        for (int64_t channels : {1, 16, 35}) run_both(kernels, Batch(used, padding, channels, samples, dtype));
      }
    }
    run_both(kernels, Batch(9000, 9000, 16, samples, Dtype::kFloat32));  // several tasks
  }
}

}  // namespace sparsejax
