// Sites as 64-bit keys. _core/site_keys.py describes them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparsejax {

constexpr uint64_t kPaddingKey = ~uint64_t{0};
constexpr int64_t kCoordinateLimit = int64_t{1} << 30;
constexpr int kMostAxes = 4;

struct Keys {
  uint32_t* words;  // [2, size], high words first
  int64_t size;

  uint64_t operator[](int64_t i) const { return uint64_t{words[i]} << 32 | words[size + i]; }

  void set(int64_t i, uint64_t key) const {
    words[i] = static_cast<uint32_t>(key >> 32);
    words[size + i] = static_cast<uint32_t>(key);
  }

  // How many of these sorted keys are not padding.
  int64_t sites() const { return lower_bound(kPaddingKey); }

  // How many of these sorted keys are smaller.
  int64_t lower_bound(uint64_t key) const { return search(key, 0, size); }

  // The same, for an answer that is at least `low` and likely near it.
  int64_t skip_below(uint64_t key, int64_t low) const {
    int64_t high = low;
    for (int64_t step = 1; high < size && (*this)[high] < key; high += step, step *= 2) low = high + 1;
    return search(key, low, std::min(high, size));
  }

 private:
  int64_t search(uint64_t key, int64_t low, int64_t high) const {
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      (*this)[middle] >= key ? high = middle : low = middle + 1;
    }
    return low;
  }
};

// The bits of a key that hold the sample or one coordinate, as an offset from `least`.
struct Field {
  int64_t least, span;
  int shift;
  uint64_t mask;

  int64_t offset(uint64_t key) const { return static_cast<int64_t>(key >> shift & mask); }
  uint64_t pack(int64_t value) const { return static_cast<uint64_t>(value - least) << shift; }
};

struct Layout {
  Field fields[1 + kMostAxes] = {};

  Layout(const int32_t* box, int axes) {
    for (int i = axes, shift = 0; i >= 0; --i) {
      const uint32_t span = static_cast<uint32_t>(box[1 + axes + i]) - static_cast<uint32_t>(box[i]);
      const int width = span ? 32 - __builtin_clz(span) : 0;
      // Only a field of no bits, or a faulty grid, starts past bit 63.
      fields[i] = {box[i], span, std::min(shift, 63), (uint64_t{1} << width) - 1};
      shift += width;
    }
  }
};

}  // namespace sparsejax
