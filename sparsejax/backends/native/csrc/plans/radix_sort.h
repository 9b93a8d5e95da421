// A stable radix sort over just the bits that the keys use.
#pragma once

#include <vector>

#include "runtime/scratch.h"
#include "runtime/workers.h"

namespace sparsejax {

template <class Entry>
void sort_by_digit(const Entry* from, Entry* to, int64_t size, int shift, int bits, const Workers& workers) {
  constexpr int64_t kLeastShare = 16384;
  const int64_t digits = int64_t{1} << bits;
  const int64_t shares = std::clamp<int64_t>(size / kLeastShare, 1, workers.size());
  std::vector<int64_t> places(shares * digits);
  auto for_each_entry = [&](auto visit) {
    workers.run(shares, [&](int64_t share, int64_t) {
      int64_t* place = &places[share * digits];
      const Entry* end = from + size * (share + 1) / shares;
      const int low = shift;
      const uint64_t mask = digits - 1;
      for (const Entry* entry = from + size * share / shares; entry < end; ++entry) {
        visit(*entry, place[entry->key >> low & mask]);
      }
    });
  };
  for_each_entry([](Entry, int64_t& count) { ++count; });
  for (int64_t digit = 0, total = 0; digit < digits; ++digit) {
    for (int64_t share = 0; share < shares; ++share) {
      const int64_t count = places[share * digits + digit];
      places[share * digits + digit] = total;
      total += count;
    }
  }
  for_each_entry([to](Entry entry, int64_t& place) { to[place++] = entry; });
}

// Sorts the first `size` entries by their `key`.
template <class Entry>
void radix_sort(Scratch<Entry>& entries, int64_t size, const Workers& workers) {
  constexpr int kMostDigitBits = 11;
  uint64_t used = 0, previous = 0;
  bool in_order = true;
  for (int64_t i = 0; i < size; previous = entries[i++].key) {
    used |= entries[i].key;
    in_order &= previous <= entries[i].key;
  }
  if (in_order) return;
  Scratch<Entry> spare(size);
  const int bits = 64 - __builtin_clzll(used);
  const int digit_bits = static_cast<int>(ceil_div(bits, ceil_div(bits, kMostDigitBits)));
  for (int shift = 0; shift < bits; shift += digit_bits, std::swap(entries, spare)) {
    sort_by_digit(entries.data(), spare.data(), size, shift, digit_bits, workers);
  }
}

}  // namespace sparsejax
