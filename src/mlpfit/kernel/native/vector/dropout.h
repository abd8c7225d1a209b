// Dropout that draws the very mask that Flax does, so that a seed means the same on every path.

#pragma once

#include "../routines.h"
#include "activations.h"
#include "threefry.h"

namespace mlpfit {
namespace {

// The counter's upper half is zero, as no mask has 2^32 entries.
MLPFIT_INLINE Block threefry(Key key, Words counter) {
  return threefry({Words{} + key.first, Words{} + key.second}, {Words{}, counter});
}

// jax.random.fold_in
MLPFIT_INLINE Key fold_in(Key key, std::uint32_t number) {
  const Block block = threefry(key, Words{} + number);
  return {block.first[0], block.second[0]};
}

// These entries of jax.random.uniform
MLPFIT_INLINE Floats uniform(Key key, Words entries) {
  const Block block = threefry(key, entries);
  return from_bits((block.first ^ block.second) >> 9 | bits_of(splat(1))) - 1;
}

inline void drop(const Dropout& dropout, Matrix values, Matrix slopes) {
  const Key key = fold_in(dropout.key, dropout.layer);
  const float keep = dropout.keep, gain = 1 / keep;
  Words lanes = {};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;

  for (Index row = 0; row < values.rows; ++row) {
    for (Index column = 0; column < values.columns; column += kLanes) {
      const std::uint32_t entry = (dropout.first_row + row) * values.columns + column;
      const auto is_kept = uniform(key, entry + lanes) < keep;
      const Floats value = load(values.at(row, column)), slope = load(slopes.at(row, column));
      // JAX multiplies the dropped gradient, zero, by the slope. So a NaN there survives.
      const Floats dropped_slope = slope == slope ? splat(kBlocked) : slope;
      store(values.at(row, column), is_kept ? gain * value : Floats{});
      store(slopes.at(row, column), is_kept ? gain * slope : dropped_slope);
    }
  }
}

}  // namespace
}  // namespace mlpfit
