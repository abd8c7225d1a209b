// The elementary functions, over just the ranges that the activations need.

#pragma once

#include "simd.h"

namespace mlpfit {
namespace {

// first + x * (second + x * (third + ...))
template <typename... Rest>
MLPFIT_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fused(polynomial(x, rest...), x, splat(first));
  }
}

// exp(x) = power * (1 + excess), for a power of two and a small excess.
struct Exponential {
  Floats power, excess;

  MLPFIT_INLINE Floats value() const { return fused(power, excess, power); }
  // Stays precise near x = 0, where `value() - 1` would not.
  MLPFIT_INLINE Floats minus_one() const { return fused(power, excess, power - 1); }
};

// For x <= 0. It is exactly zero from -88 down, and NaN for NaN.
MLPFIT_INLINE Exponential exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  // log(2) in two parts. The first has few enough bits that its multiples are exact.
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  // Adding this rounds to a whole number, which is then in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;

  x = at_least(x, -88);
  const Floats rounded = fused(x, splat(kLog2E), splat(kRounder));
  const Floats twos = rounded - kRounder;
  const Floats rest = fused(twos, splat(-kLog2Low), fused(twos, splat(-kLog2High), x));
  const Floats series =
      polynomial(rest, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return {.power = from_bits((bits_of(rounded) + 127) << 23),
          .excess = fused(series, rest * rest, rest)};
}

// log(1 + x) for 0 <= x <= 1, by the series of 2 atanh(x / (2 + x)).
MLPFIT_INLINE Floats log_one_plus(Floats x) {
  const Floats ratio = x / (2 + x);
  return ratio *
         polynomial(ratio * ratio, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
}

struct Wave {
  Floats sine, cosine;
};

MLPFIT_INLINE Wave wave(Floats x) {
  constexpr float kTwoOverPi = 0.636619772f, kRounder = 0x1.8p23f;
  // A quarter turn in three parts, which is exact enough up to kFarthest.
  constexpr float kQuarter[] = {0x1.921fb6p0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
  constexpr float kFarthest = 1e5f;

  const Floats rounded = fused(x, splat(kTwoOverPi), splat(kRounder));
  const Floats quarters = rounded - kRounder;
  Floats rest = x;
  for (const float part : kQuarter) rest = fused(quarters, splat(-part), rest);
  const Floats square = rest * rest;
  const Floats odd = fused(polynomial(square, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880),
                           square * rest, rest);
  const Floats even =
      polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);

  // Each quarter turn swaps the two, and each half turn flips their signs.
  const Words turn = bits_of(rounded);
  const auto is_swapped = (turn & 1) != 0;
  Wave result{from_bits(bits_of(is_swapped ? even : odd) ^ (turn << 30 & kSignBit)),
              from_bits(bits_of(is_swapped ? odd : even) ^ ((turn + 1) << 30 & kSignBit))};

  const auto is_far = magnitude(x) > kFarthest;
  int any_is_far = 0;
  for (int i = 0; i < kLanes; ++i) any_is_far |= is_far[i];
  for (int i = 0; any_is_far && i < kLanes; ++i) {
    if (!is_far[i]) continue;
    result.sine[i] = __builtin_sin(x[i]);
    result.cosine[i] = __builtin_cos(x[i]);
  }
  return result;
}

}  // namespace
}  // namespace mlpfit
