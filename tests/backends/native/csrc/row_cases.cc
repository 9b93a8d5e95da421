// The row-wise kernels against sums taken a number at a time.
#include <cmath>

#include "kernels/row_edges.h"
#include "numbers.h"

namespace sparsejax {
namespace {

// Padding among the rows and after them.
std::vector<uint8_t> random_mask(int used, int padding) {
  std::vector<uint8_t> mask(used + padding);
  for (int row = 0; row < used; ++row) mask[row] = row < used / 3 || draw(0, 4) > 0;
  return mask;
}

double smooth(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kExactGelu) return x * std::erfc(-x / std::sqrt(2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

void multiply(const Kernels& kernels, const RowProblem& p, Activation activation) {
  ++cases;
  constexpr int64_t kOutputs = 17;
  const Numbers x(p.dtype, p.capacity * p.channels, true), kernel(p.dtype, p.channels * kOutputs, true);
  std::vector<double> expected(p.capacity * kOutputs), sums = expected;
  for (int64_t at = 0; at < p.capacity * kOutputs; ++at) {
    for (int64_t i = 0, row = at / kOutputs; p.mask[row] && i < p.channels; ++i) {
      sums[at] += x.values[row * p.channels + i] * kernel.values[i * kOutputs + at % kOutputs];
    }
    expected[at] = smooth(activation, sums[at]);
  }
  Threads threads(1 + cases % 4);
  Numbers out(p.dtype, expected.size(), true), values = out;
  const RowEdges edges(p.mask, static_cast<int32_t>(p.capacity));
  kernels.conv(edges.problem(p.channels, kOutputs, p.dtype), x.bytes.data(), kernel.bytes.data(),
               {false, nullptr, nullptr, nullptr, nullptr, activation, values.bytes.data()}, out.bytes.data(),
               threads.workers);
  edges.clear_padding(values.bytes.data(), values.bytes.size() / p.capacity);
  expect(is_near(out, expected) && is_near(values, sums), "the linear layer");
}

void normalise_and_back(const Kernels& kernels, const RowProblem& p, Activation activation) {
  ++cases;
  constexpr float kEpsilon = 0.5;
  const int64_t size = p.capacity * p.channels;
  const Numbers x(p.dtype, size, true), g(p.dtype, size, true);
  const Numbers scale(Dtype::kFloat32, p.channels, true), shift(Dtype::kFloat32, p.channels, true);
  std::vector<double> out(size), for_x(size), changes(size), for_scale(p.channels), for_shift(p.channels);
  for (int64_t first = 0; first < size; first += p.channels) {
    if (!p.mask[first / p.channels]) continue;
    const double *row = &x.values[first], *given = &g.values[first];
    const double mean = std::accumulate(row, row + p.channels, 0.0) / p.channels;
    const double spread =
        std::sqrt(std::inner_product(row, row + p.channels, row, 0.0) / p.channels - mean * mean + kEpsilon);
    for (int64_t i = 0; i < p.channels; ++i) {
      const double standard = (row[i] - mean) / spread;
      out[first + i] = smooth(activation, standard * scale.values[i] + shift.values[i] + given[i]);
      changes[first + i] = given[i] * (smooth(activation, row[i] + 1e-6) - smooth(activation, row[i] - 1e-6)) / 2e-6;
      for_scale[i] += given[i] * standard, for_shift[i] += given[i];
      for (int64_t j = 0; j < p.channels; ++j) {
        const double slope = ((i == j) - (1 + standard * (row[j] - mean) / spread) / p.channels) / spread;
        for_x[first + j] += given[i] * scale.values[i] * slope;
      }
    }
  }

  Threads threads(1 + cases % 4);
  Numbers rows = x, scales = scale, shifts = shift;
  const Epilogue epilogue{false, scale.bytes.data(), shift.bytes.data(), g.bytes.data(), nullptr, activation};
  kernels.layer_norm(p, x.bytes.data(), epilogue, kEpsilon, rows.bytes.data(), threads.workers);
  expect(is_near(rows, out), "the layer norm");
  rows = x;
  kernels.layer_slopes(p, x.bytes.data(), scale.floats(), g.bytes.data(), kEpsilon,
                       {rows.bytes.data(), scales.floats(), shifts.floats()}, threads.workers);
  expect(is_near(rows, for_x) && is_near(scales, for_scale) && is_near(shifts, for_shift), "the layer norm's slopes");
  rows = x;
  kernels.activate(p, x.bytes.data(), g.bytes.data(), activation, rows.bytes.data(), threads.workers);
  expect(is_near(rows, changes), "an activation's slope");
}

}  // namespace

void run_row_cases(const Kernels& kernels) {
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16}) {
    for (auto [used, padding] : {std::pair{0, 1}, {1, 0}, {33, 9}, {2100, 3}}) {
      const std::vector<uint8_t> mask = random_mask(used, padding);
      for (auto [channels, activation] :
           {std::pair{2, Activation::kSilu}, {16, Activation::kTanhGelu}, {35, Activation::kExactGelu}}) {
        if (used * channels > 5000) continue;
        const RowProblem p{mask.data(), nullptr, used + padding, channels, 1, dtype, false};
        multiply(kernels, p, activation);
        normalise_and_back(kernels, p, activation);
      }
    }
  }
}

}  // namespace sparsejax
