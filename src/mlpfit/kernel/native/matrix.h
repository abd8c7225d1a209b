// A view of floats as a matrix. It owns nothing.

#pragma once

#include <cstdint>

namespace mlpfit {

using Index = std::int64_t;

// The floats in a cache line, which is also the widest vector.
inline constexpr Index kLine = 16;

// Code that every instruction set uses must be inlined. Were it compiled as a function, the linker
// might keep the AVX-512 copy for them all.
#define MLPFIT_INLINE [[gnu::always_inline]] inline

MLPFIT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
MLPFIT_INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
MLPFIT_INLINE Index round_up(Index a, Index multiple) { return divide_up(a, multiple) * multiple; }

// The indices from `start` up to, but not including, `stop`.
struct Range {
  Index start, stop;

  MLPFIT_INLINE Index size() const { return stop - start; }
};

template <typename Float>
struct View {
  Float* data = nullptr;
  Index rows = 0, columns = 0;
  Index row_step = 0, column_step = 1;

  MLPFIT_INLINE Float* at(Index row, Index column) const {
    return data + row * row_step + column * column_step;
  }
  MLPFIT_INLINE View rows_in(Range range) const {
    return {data ? at(range.start, 0) : data, range.size(), columns, row_step, column_step};
  }
  MLPFIT_INLINE View columns_in(Range range) const {
    return {at(0, range.start), rows, range.size(), row_step, column_step};
  }
  MLPFIT_INLINE View transposed() const { return {data, columns, rows, column_step, row_step}; }
  MLPFIT_INLINE operator View<const float>() const {
    return {data, rows, columns, row_step, column_step};
  }
};

// Where `row_step` exceeds `columns`, the gap is padding: any routine may read or write it, and no
// result depends on what it holds. A "padded" matrix has rows of whole cache lines.
using Matrix = View<float>;
using ConstMatrix = View<const float>;

}  // namespace mlpfit
