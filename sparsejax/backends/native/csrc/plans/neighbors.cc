// Finds the points within each query's window. backends/_portable_neighbors.py describes the search.
#include <cmath>

#include "plans/plans.h"
#include "runtime/scratch.h"

namespace sparsejax {
namespace {

constexpr int64_t kQueriesInTask = 512;

template <class T, int kAxes>
class Searcher {
  static constexpr int kLines = 1 << (kAxes - 1);

 public:
  explicit Searcher(const Search& search)
      : s_(search),
        keys_(search.keys.size),
        firsts_(search.queries * kLines),
        points_(static_cast<const T*>(search.points)),
        centres_(static_cast<const T*>(search.centres)) {
    for (int64_t i = 0; i < s_.keys.size; ++i) keys_[i] = s_.keys[i];
    std::copy_n(static_cast<const T*>(search.rule), 3 * kAxes, &rule_[0][0]);
  }

  void run(Neighbors out, const Workers& workers) const {
    const Scratch<int64_t> splits(s_.queries + 1);
    for_each_query(workers, [&](int64_t query) {
      locate(query);
      int64_t count = 0;
      scan(query, [&](int64_t, const T*, bool inside) { count += inside; });
      splits[query + 1] = count;
    });
    splits[0] = out.row_splits[0] = 0;
    for (int64_t query = 1; query <= s_.queries; ++query) {
      splits[query] += splits[query - 1];
      out.row_splits[query] = static_cast<int32_t>(std::min<int64_t>(splits[query], INT32_MAX));
    }
    for_each_query(workers, [&](int64_t query) {
      int64_t edge = splits[query];
      const int64_t end = std::min(splits[query + 1], out.capacity);
      if (edge >= end) return;
      scan(query, [&](int64_t slot, const T* place, bool inside) {
        if (!inside || edge == end) return;
        out.index[edge] = s_.rows[slot];
        out.taps[edge++] = tap_at(place);
      });
    });
    const int64_t edges = std::min(splits[s_.queries], out.capacity);
    for (int32_t* list : {out.index, out.taps}) std::fill(list + edges, list + out.capacity, 0);
  }

 private:
  template <class Visit>
  void for_each_query(const Workers& workers, Visit visit) const {
    workers.run(ceil_div(s_.queries, kQueriesInTask), [&](int64_t task, int64_t) {
      const int64_t end = std::min((task + 1) * kQueriesInTask, s_.queries);
      for (int64_t query = task * kQueriesInTask; query < end; ++query) visit(query);
    });
  }

  uint64_t bound(int64_t query, int column, int end) const {
    return uint64_t{s_.columns[query * kLines + column]} << 32 | s_.depths[2 * query + end];
  }

  // The columns' searches go in step and without branches, so that their loads overlap.
  void locate(int64_t query) const {
    int64_t firsts[kLines] = {};
    uint64_t wanted[kLines];
    for (int column = 0; column < kLines; ++column) wanted[column] = bound(query, column, 0);
    for (int64_t size = s_.keys.size; size > 1; size -= size / 2) {
      for (int column = 0; column < kLines; ++column)
        firsts[column] += -int64_t{keys_[firsts[column] + size / 2 - 1] < wanted[column]} & size / 2;
    }
    for (int column = 0; column < kLines; ++column) {
      firsts_[query * kLines + column] =
          static_cast<int32_t>(firsts[column] + (keys_[firsts[column]] < wanted[column]));
    }
  }

  template <class Visit>
  void scan(int64_t query, Visit visit) const {
    const T* centre = centres_ + query * kAxes;
    for (int column = 0; column < kLines; ++column) {
      const uint64_t last = bound(query, column, 1);
      for (int64_t slot = firsts_[query * kLines + column]; slot < s_.keys.size && keys_[slot] <= last; ++slot) {
        T place[kAxes];
        bool inside = true;
        for (int axis = 0; axis < kAxes; ++axis) {
          place[axis] = (points_[slot * kAxes + axis] - centre[axis]) / rule_[0][axis] + rule_[1][axis];
          inside &= std::abs(place[axis]) <= rule_[2][axis];
        }
        visit(slot, place, inside);
      }
    }
  }

  int32_t tap_at(const T* place) const {
    int64_t tap = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t size = s_.kernel_size[axis];
      // Clamped before it is converted, since under a mangled rule it may be infinite.
      const T cell = std::clamp<T>(place[axis] + static_cast<T>(size) / 2, 0, static_cast<T>(size));
      tap = tap * size + std::min(static_cast<int64_t>(cell), size - 1);
    }
    return static_cast<int32_t>(tap);
  }

  const Search s_;
  const Scratch<uint64_t> keys_;
  const Scratch<int32_t> firsts_;
  const T *points_, *centres_;
  T rule_[3][kAxes];
};

template <class T>
void find_typed(const Search& search, Neighbors out, const Workers& workers) {
  switch (search.axes) {
    case 1: return Searcher<T, 1>(search).run(out, workers);
    case 2: return Searcher<T, 2>(search).run(out, workers);
    case 3: return Searcher<T, 3>(search).run(out, workers);
    default: return Searcher<T, 4>(search).run(out, workers);
  }
}

}  // namespace

void find_neighbors(const Search& search, Neighbors out, const Workers& workers) {
  search.doubles ? find_typed<double>(search, out, workers) : find_typed<float>(search, out, workers);
}

}  // namespace sparsejax
