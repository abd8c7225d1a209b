// Layer norm and RMS norm, and their derivatives.

#pragma once

#include "../routines.h"
#include "simd.h"

namespace mlpfit {
namespace {

// The mean of `term(column, like)`. It keeps a line's worth of sums whatever the width of the
// vectors, so that every instruction set adds in the same order.
template <typename Term>
MLPFIT_INLINE float mean_along_row(Index columns, Term term) {
  Floats vectors[kLine / kLanes] = {};
  Index column = 0;
  for (; column + kLine <= columns; column += kLine) {
#pragma GCC unroll 4
    for (Index i = 0; i < kLine / kLanes; ++i) vectors[i] += term(column + i * kLanes, Floats{});
  }
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[4];
  __builtin_memcpy(quads, vectors, sizeof quads);
  const Quad quad = (quads[0] + quads[2]) + (quads[1] + quads[3]);
  float total = (quad[0] + quad[2]) + (quad[1] + quad[3]);
  for (; column < columns; ++column) total += term(column, float{});
  return total / columns;
}

inline void normalize(const Normalization& norm) {
  const Index columns = norm.input.columns;
  const float *const gain = norm.gain, *const offset = norm.offset;
  const bool rectifies = norm.rectifies;
  for (Index row = 0; row < norm.input.rows; ++row) {
    const float* const input = norm.input.at(row, 0);
    float *const normalized = norm.normalized.at(row, 0), *const out = norm.out.at(row, 0);

    const auto value = [&](Index i, auto like) { return load_like(like, input + i); };
    const float mean = offset ? mean_along_row(columns, value) : 0;
    const float variance = mean_along_row(columns, [&](Index i, auto like) {
      const auto centred = value(i, like) - mean;
      return centred * centred;
    });
    const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
    *norm.factors.at(row, 0) = factor;

    along_row(columns, [&](Index i, auto like) {
      auto result = (value(i, like) - mean) * factor;
      store(normalized + i, result);
      result *= load_like(like, gain + i);
      if (offset) result += load_like(like, offset + i);
      if (rectifies) result = result < 0 ? decltype(like){} : result;
      store(out + i, result);
    });
  }
}

inline void pull_back_norm(const NormGradient& norm) {
  const Index columns = norm.by_out.columns;
  const float* const gain = norm.gain;
  const bool accumulates = norm.accumulates;
  for (Index row = 0; row < norm.by_out.rows; ++row) {
    const float *const by_out = norm.by_out.at(row, 0), *const values = norm.normalized.at(row, 0);
    const float* const gate = norm.gate.data ? norm.gate.at(row, 0) : nullptr;
    float* const by_input = norm.by_input.at(row, 0);

    const auto by_normalized = [&](Index i, auto like) {
      return load_like(like, by_out + i) * load_like(like, gain + i);
    };
    const float through_mean = norm.centres ? mean_along_row(columns, by_normalized) : 0;
    const float through_variance = mean_along_row(columns, [&](Index i, auto like) {
      return by_normalized(i, like) * load_like(like, values + i);
    });
    const float factor = *norm.factors.at(row, 0);

    along_row(columns, [&](Index i, auto like) {
      const auto shared = through_mean + through_variance * load_like(like, values + i);
      auto result = (by_normalized(i, like) - shared) * factor;
      if (accumulates) result += load_like(like, by_input + i);
      if (gate) result = load_like(like, gate + i) > 0 ? result : decltype(like){};
      store(by_input + i, result);
    });
  }
}

}  // namespace
}  // namespace mlpfit
