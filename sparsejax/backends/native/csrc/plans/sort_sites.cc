// Finds the distinct sites among some rows, in sorted order.
#include "plans/bounds.h"
#include "plans/plans.h"
#include "plans/radix_sort.h"

namespace sparsejax {

int64_t sort_sites(Rows rows, int64_t batch_size, SortedGrid out, int32_t* order, int32_t* numbers,
                   const Workers& workers) {
  struct __attribute__((packed)) Entry {
    uint64_t key;
    int32_t row;
  };
  Bounds bounds;
  int64_t active = 0;
  for (int64_t row = 0; row < rows.size; ++row) {
    if (!rows.mask[row]) continue;
    ++active;
    for (int axis = 0; axis < rows.axes; ++axis) {
      bounds.include(axis, rows.coords[row * rows.axes + axis], rows.coords[row * rows.axes + axis]);
    }
  }
  const Layout layout = bounds.write_box(out.box, rows.axes, batch_size);

  Scratch<Entry> entries(active);
  for (int64_t row = 0, entry = 0, padding = active; row < rows.size; ++row) {
    if (!rows.mask[row]) {
      numbers[padding] = static_cast<int32_t>(rows.size);
      order[padding++] = static_cast<int32_t>(row);
      continue;
    }
    uint64_t key = layout.fields[0].pack(std::clamp<int64_t>(rows.batch[row], 0, batch_size - 1));
    for (int axis = 0; axis < rows.axes; ++axis) {
      key |= layout.fields[1 + axis].pack(in_range(rows.coords[row * rows.axes + axis]));
    }
    entries[entry++] = {key, static_cast<int32_t>(row)};
  }
  radix_sort(entries, active, workers);

  int64_t sites = 0;
  for (int64_t i = 0; i < active; ++i) {
    sites += i == 0 || entries[i].key != entries[i - 1].key;
    out.keys.set(sites - 1, entries[i].key);
    order[i] = entries[i].row;
    numbers[i] = static_cast<int32_t>(sites - 1);
  }
  for (int64_t slot = sites; slot < rows.size; ++slot) out.keys.set(slot, kPaddingKey);
  return sites;
}

}  // namespace sparsejax
