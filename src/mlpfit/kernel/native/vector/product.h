// The matrix product.
//
// The right matrix is taken a panel at a time: a few vectors wide, and shallow enough to stay in
// the cache. Tiles of a few left rows are multiplied by it, with their sums in registers.

#pragma once

#include "../routines.h"
#include "simd.h"

namespace mlpfit {
namespace {

// AVX2 has 16 registers, which hold six rows of two sums. The others have 32, for six rows of four.
constexpr int kPanelVectors = kLanes == 8 ? 2 : 4;
constexpr Index kPanelWidth = kPanelVectors * kLanes;
// A panel's terms are summed apart and then added to the total, which also keeps long sums precise.
constexpr Index kPanelDepth = 256;
// The rows of the left matrix that stay in the second cache while the panels go by.
constexpr Index kBlockRows = 264;
template <int kVectors>
constexpr int kTileRows = kVectors == kPanelVectors ? 6 : 8;

// Multiplies `kRows` rows, from `row` on, by a right matrix that is `kVectors` wide.
template <int kRows, int kVectors>
MLPFIT_INLINE void multiply_tile(const Product& product, Index row) {
  Floats sums[kRows][kVectors] = {};
  const auto for_each_sum = [&](auto&& visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) visit(sums[i][j], i, j * kLanes);
    }
  };

  const ConstMatrix left = product.left, right = product.right;
  const float* left_column = left.at(row, 0);
  const float* right_row = right.data;
#pragma GCC unroll 2
  for (Index k = right.rows; k > 0; --k) {
    for_each_sum([&](Floats& sum, int i, int column) {
      sum = fused(splat(left_column[i * left.row_step]), load(right_row + column), sum);
    });
    left_column += left.column_step;
    right_row += right.row_step;
  }

  float* const out = product.out.at(row, 0);
  const Index out_step = product.out.row_step;
  if (product.bias) {
    for_each_sum([&](Floats& sum, int, int column) { sum += load(product.bias + column); });
  }
  if (product.accumulates) {
    for_each_sum([&](Floats& sum, int i, int column) { sum += load(out + i * out_step + column); });
  }
  if (product.rectifies) {
    for_each_sum([&](Floats& sum, int, int) { sum = at_least(sum, 0); });
  }
  if (product.gate.data) {
    for_each_sum([&](Floats& sum, int i, int column) {
      sum = load(product.gate.at(row + i, 0) + column) > 0 ? sum : Floats{};
    });
  }
  for_each_sum([&](Floats& sum, int i, int column) { store(out + i * out_step + column, sum); });
}

// Takes the narrowest tiles that cover the result.
template <int kVectors = kPanelVectors>
void multiply_tiles(const Product& product) {
  if constexpr (kVectors > 1) {
    if (product.out.columns <= (kVectors - 1) * kLanes)
      return multiply_tiles<kVectors - 1>(product);
  }
  constexpr int kRows = kTileRows<kVectors>;
  const Index rows = product.out.rows;
  // One full tile fewer often leaves a multiple of four, and single rows are slow.
  Index full_rows = rows - rows % kRows;
  if (full_rows > 0 && (rows - full_rows + kRows) % 4 < (rows - full_rows) % 4) full_rows -= kRows;

  Index row = 0;
  for (; row < full_rows; row += kRows) multiply_tile<kRows, kVectors>(product, row);
  for (; row + 4 <= rows; row += 4) multiply_tile<4, kVectors>(product, row);
  for (; row < rows; ++row) multiply_tile<1, kVectors>(product, row);
}

inline void copy(ConstMatrix from, Matrix to) {
  if (from.column_step != 1 || to.column_step != 1 || from.columns == 1) {
    for (Index column = 0; column < from.columns; ++column) {
      for (Index row = 0; row < from.rows; ++row) *to.at(row, column) = *from.at(row, column);
    }
    return;
  }
  const Index whole = from.columns / kLanes * kLanes, rest = from.columns - whole;
  for (Index row = 0; row < from.rows; ++row) {
    for (Index i = 0; i < whole; i += kLanes) store(to.at(row, i), load(from.at(row, i)));
    if (rest) store_first(rest, to.at(row, whole), load_first(rest, from.at(row, whole)));
  }
}

// Copies four columns of four, which lie along memory, into rows that do.
MLPFIT_INLINE void transpose_square(const float* from, Index column_step, float* to,
                                    Index row_step) {
  using Quad = float __attribute__((vector_size(16)));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = load<Quad>(from), b = load<Quad>(from + column_step);
  const Quad c = load<Quad>(from + 2 * column_step), d = load<Quad>(from + 3 * column_step);
  store(to, low(low(a, c), low(b, d)));
  store(to + row_step, high(low(a, c), low(b, d)));
  store(to + 2 * row_step, low(high(a, c), high(b, d)));
  store(to + 3 * row_step, high(high(a, c), high(b, d)));
}

// Copies a panel to `memory`, as rows that are filled up with zeros.
inline ConstMatrix pack(ConstMatrix panel, float* memory) {
  const Matrix packed{memory, panel.rows, panel.columns, round_up(panel.columns, kLanes)};
  const Index whole = panel.columns / kLanes * kLanes, rest = panel.columns - whole;
  if (panel.column_step == 1) {
    for (Index row = 0; row < panel.rows; ++row) {
      for (Index i = 0; i < whole; i += kLanes) store(packed.at(row, i), load(panel.at(row, i)));
      if (rest) store(packed.at(row, whole), load_first(rest, panel.at(row, whole)));
    }
    return packed;
  }
  for (Index row = 0; rest && row < panel.rows; ++row) store(packed.at(row, whole), Floats{});

  const Range rows{0, panel.row_step == 1 ? panel.rows / 4 * 4 : 0};
  const Range columns{0, panel.columns / 4 * 4};
  for (Index column = 0; column < columns.stop; column += 4) {
    for (Index row = 0; row < rows.stop; row += 4) {
      transpose_square(panel.at(row, column), panel.column_step, packed.at(row, column),
                       packed.row_step);
    }
  }
  const Range other_rows{rows.stop, panel.rows}, other_columns{columns.stop, panel.columns};
  copy(panel.rows_in(rows).columns_in(other_columns), packed.columns_in(other_columns));
  copy(panel.rows_in(other_rows), packed.rows_in(other_rows));
  return packed;
}

// Whether the rows can be read or written as whole vectors, as far as column `stop`. A view of some
// columns starts at a whole line, so if the rows are whole lines, its last vector stays inside
// them.
inline bool holds_vectors(ConstMatrix matrix, Index stop) {
  return matrix.column_step == 1 && (stop % kLanes == 0 || matrix.row_step % kLine == 0);
}

// Rows that are an even number of lines apart share few sets of the cache, and evict each other.
inline bool suits_cache(ConstMatrix matrix) {
  return matrix.row_step % (2 * kLine) == kLine || matrix.rows * matrix.row_step <= 4096;
}

// Aligned floats that last until the function returns. They are no more than is needed, as a thread
// that predicts may have a small stack. Neither use takes more than 66 KiB.
#define MLPFIT_ON_STACK(count) aligned_to_line(__builtin_alloca(((count) + kLine) * sizeof(float)))

MLPFIT_INLINE float* aligned_to_line(void* memory) {
  return reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(memory) + 63) / 64 * 64);
}

// Computes some `columns` of a product whose right matrix is no deeper than a panel.
[[gnu::noinline]] inline void multiply_panel(Product product, Range columns) {
  const bool is_read_once = product.out.rows <= kTileRows<kPanelVectors>;
  const bool is_usable =
      holds_vectors(product.right, columns.stop) && (is_read_once || suits_cache(product.right));
  product.right = product.right.columns_in(columns);
  const Index width = round_up(columns.size(), kLanes);
  if (!is_usable) product.right = pack(product.right, MLPFIT_ON_STACK(product.right.rows * width));

  alignas(64) float bias[kPanelWidth];
  if (product.bias) product.bias += columns.start;
  if (product.bias && columns.size() % kLanes != 0) {
    product.bias = pack({product.bias, 1, columns.size()}, bias).data;
  }
  if (product.gate.data) product.gate = product.gate.columns_in(columns);

  const Matrix out = product.out.columns_in(columns);
  if (holds_vectors(product.out, columns.stop)) {
    product.out = out;
    return multiply_tiles(product);
  }
  // Whole vectors would run into the next row, so the result takes a detour.
  float* const detour = MLPFIT_ON_STACK(out.rows * width);
  product.out = {detour, out.rows, out.columns, width};
  if (product.accumulates) pack(out, detour);
  multiply_tiles(product);
  copy(product.out, out);
}

inline void multiply(const Product& whole) {
  const Index rows = whole.out.rows, columns = whole.out.columns, depth = whole.right.rows;
  for (Index k = 0; k < depth; k += kPanelDepth) {
    const Range terms{k, least(k + kPanelDepth, depth)};
    const bool is_first = terms.start == 0, is_last = terms.stop == depth;
    for (Index row = 0; row < rows; row += kBlockRows) {
      const Range block{row, least(row + kBlockRows, rows)};
      const Product part{
          .left = whole.left.rows_in(block).columns_in(terms),
          .right = whole.right.rows_in(terms),
          .out = whole.out.rows_in(block),
          .bias = is_first ? whole.bias : nullptr,
          .accumulates = whole.accumulates || !is_first,
          .rectifies = whole.rectifies && is_last,
          .gate = whole.gate.data && is_last ? whole.gate.rows_in(block) : ConstMatrix{},
      };
      for (Index column = 0; column < columns; column += kPanelWidth) {
        multiply_panel(part, {column, least(column + kPanelWidth, columns)});
      }
    }
  }
}

}  // namespace
}  // namespace mlpfit
