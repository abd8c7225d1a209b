// Plain sums.

#pragma once

#include "simd.h"

namespace mlpfit {
namespace {

// Rows are summed apart in runs of this many, which keeps long sums precise.
constexpr Index kRunRows = 256;

// The sum of `term(row)`, which is for one column or for a vector of them.
template <typename Term>
MLPFIT_INLINE auto sum_down(Index rows, Term term) {
  using Value = decltype(term(0));
  Value total = {};
  for (Index start = 0; start < rows; start += kRunRows) {
    const Index stop = least(start + kRunRows, rows);
    Value sums[4] = {};  // Four, so that no addition waits for the one before.
    Index row = start;
    for (; row + 4 <= stop; row += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] += term(row + i);
    }
    for (; row < stop; ++row) sums[0] += term(row);
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return total;
}

inline void sum_rows(ConstMatrix matrix, float* sums) {
  along_row(matrix.columns, [&](Index column, auto like) {
    const auto term = [&](Index row) { return load_like(like, matrix.at(row, column)); };
    store(sums + column, sum_down(matrix.rows, term));
  });
}

inline void sum_row_products(ConstMatrix first, ConstMatrix second, float* sums) {
  along_row(first.columns, [&](Index column, auto like) {
    const auto term = [&](Index row) {
      return load_like(like, first.at(row, column)) * load_like(like, second.at(row, column));
    };
    store(sums + column, sum_down(first.rows, term));
  });
}

inline void add(const float* from, float* to, Index count) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(to + i) + load(from + i));
  for (; i < count; ++i) to[i] += from[i];
}

}  // namespace
}  // namespace mlpfit
