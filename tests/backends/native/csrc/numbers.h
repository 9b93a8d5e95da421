// Inputs and expected results that every dtype holds exactly.
#pragma once

#include <cstring>

#include "harness.h"
#include "kernels/interface.h"

namespace sparsejax {

// Numbers in a dtype's bytes. Whole numbers up to 256 are exact in all of them, and no case's sum leaves that range.
struct Numbers {
  Dtype dtype;
  std::vector<double> values;
  std::vector<char> bytes;

  Numbers(Dtype dtype, int64_t size, bool random) : dtype(dtype), values(size) {
    for (double& value : values) value = random && draw(0, 2) == 0 ? 2 * draw(0, 1) - 1 : 0;
    encode();
  }

  float* floats() { return reinterpret_cast<float*>(bytes.data()); }
  const float* floats() const { return reinterpret_cast<const float*>(bytes.data()); }

  void encode() {
    const size_t width = dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
    bytes = std::vector<char>(values.size() * width);
    for (size_t i = 0; i < values.size(); ++i) {
      const float single = static_cast<float>(values[i]);
      uint32_t bits;
      std::memcpy(&bits, &single, 4);
      if (dtype == Dtype::kBfloat16) bits >>= 16;
      if (dtype == Dtype::kFloat16 && bits) bits = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) - (112u << 23)) >> 13);
      std::memcpy(&bytes[i * width], width == 8 ? static_cast<void*>(&values[i]) : &bits, width);
    }
  }
};

// For float32 and bfloat16. `from_bfloats` says that float32 sums have terms that were rounded to bfloat16.
inline bool is_near(const Numbers& found, const std::vector<double>& expected, bool from_bfloats = false) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool is_wide = found.dtype == Dtype::kFloat32;
    uint32_t bits = 0;
    std::memcpy(&bits, &found.bytes[i * (is_wide ? 4 : 2)], is_wide ? 4 : 2);
    if (!is_wide) bits <<= 16;
    float value;
    std::memcpy(&value, &bits, 4);
    if (!(std::abs(value - expected[i]) < (is_wide && !from_bfloats ? 1e-5 : 1e-2) * (1 + std::abs(expected[i]))))
      return false;
  }
  return true;
}

}  // namespace sparsejax
