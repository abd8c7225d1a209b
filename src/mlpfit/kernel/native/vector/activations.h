// The activations of `core/activations.py`, each with its derivative.

#pragma once

#include "../routines.h"
#include "elementary.h"

namespace mlpfit {
namespace {

struct Activated {
  Floats value, slope;
};

// Where JAX's derivative selects zero, it stops even an infinite gradient, which a slope of zero
// would turn into NaN. A slope of -0 marks those places.
constexpr float kBlocked = -0.f;

MLPFIT_INLINE Activated linear(Floats x) { return {x, splat(1)}; }

MLPFIT_INLINE Activated relu(Floats x) {
  return {at_least(x, 0), x > 0 ? splat(1) : splat(kBlocked)};
}

MLPFIT_INLINE Activated relu6(Floats x) {
  return {at_most(at_least(x, 0), 6), x < 6 ? relu(x).slope : splat(kBlocked)};
}

MLPFIT_INLINE Activated leaky_relu(Floats x, float alpha) {
  const Floats slope = x >= 0 ? splat(1) : splat(alpha);
  return {slope * x, slope};
}

MLPFIT_INLINE Activated hard_sigmoid(Floats x) {
  const Floats line = fused(x, splat(0.2f), splat(0.5f));
  const Floats slope = line < 0 ? splat(kBlocked) : splat(0.2f);
  return {at_most(at_least(line, 0), 1), line > 1 ? splat(kBlocked) : slope};
}

MLPFIT_INLINE Activated elu(Floats x, float alpha = 1) {
  const Exponential power = exponential(-magnitude(x));
  return {x > 0 ? x : alpha * power.minus_one(), x > 0 ? splat(1) : alpha * power.value()};
}

MLPFIT_INLINE Activated selu(Floats x) {
  constexpr float kScale = 1.05070099f, kAlpha = 1.67326324f;
  const auto [value, slope] = elu(x, kAlpha);
  return {kScale * value, kScale * slope};
}

MLPFIT_INLINE Activated sigmoid(Floats x) {
  const Floats odds = exponential(-magnitude(x)).value();
  const Floats greater = 1 / (1 + odds), lesser = odds * greater;
  return {x >= 0 ? greater : lesser, greater * lesser};
}

MLPFIT_INLINE Activated tanh(Floats x) {
  const Floats fall = exponential(-2 * magnitude(x)).minus_one();
  const Floats size = magnitude(fall / (2 + fall));
  return {from_bits(bits_of(size) | (bits_of(x) & kSignBit)), (1 - size) * (1 + size)};
}

MLPFIT_INLINE Activated softplus(Floats x) {
  return {at_least(x, 0) + log_one_plus(exponential(-magnitude(x)).value()), sigmoid(x).value};
}

MLPFIT_INLINE Activated softsign(Floats x) {
  const Floats divisor = 1 + magnitude(x), value = x / divisor;
  return {value, (1 - magnitude(value)) / divisor};
}

// x * gate(x), by the product rule.
MLPFIT_INLINE Activated gated(Floats x, Activated gate) {
  return {x * gate.value, fused(x, gate.slope, gate.value)};
}

MLPFIT_INLINE Activated swish(Floats x) { return gated(x, sigmoid(x)); }

MLPFIT_INLINE Activated mish(Floats x) {
  const Activated inner = softplus(x), outer = tanh(inner.value);
  return gated(x, {outer.value, outer.slope * inner.slope});
}

MLPFIT_INLINE Activated gelu(Floats x) {
  constexpr float kPeakDensity = 0.398942280f;
  const Floats bell = exponential(-0.5f * x * x).value();
  // The normal distribution's tail over the bell, fitted to a relative error of 1.5e-7.
  const Floats t = 1 / fused(magnitude(x), splat(0.3f), splat(1));
  const Floats tail = bell * t *
                      polynomial(t, 0.119629259f, 0.120754549f, 0.099909871f, 0.128573275f,
                                 -0.0537050235f, 0.206375975f, -0.157215646f, 0.0356776667f);
  return gated(x, {x > 0 ? 1 - tail : tail, kPeakDensity * bell});
}

// (1 + tanh(u)) / 2 is sigmoid(2 u), so the usual constants are doubled.
MLPFIT_INLINE Activated gelu_new(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const auto [value, slope] = sigmoid(x * polynomial(x * x, kLinear, kCubic));
  return gated(x, {value, slope * polynomial(x * x, kLinear, 3 * kCubic)});
}

MLPFIT_INLINE Activated sin(Floats x) {
  const auto [sine, cosine] = wave(x);
  return {sine, cosine};
}

template <typename Function>
void activate_with(Function function, Matrix values, Matrix slopes) {
  const auto for_each_vector = [&](auto visit) {
    for (Index row = 0; row < values.rows; ++row) {
      for (Index column = 0; column < values.columns; column += kLanes) {
        const Activated result = function(load(values.at(row, column)));
        store(values.at(row, column), result.value);
        visit(row, column, result.slope);
      }
    }
  };
  if (!slopes.data) return for_each_vector([](Index, Index, Floats) {});
  for_each_vector(
      [&](Index row, Index column, Floats slope) { store(slopes.at(row, column), slope); });
}

inline void activate(Activation activation, float alpha, Matrix values, Matrix slopes) {
  // Each lambda has a type of its own, and so gets a loop of its own with the function inlined.
  const auto with = [&](auto function) { activate_with(function, values, slopes); };
  switch (activation) {
    case Activation::kLinear: return with([](Floats x) { return linear(x); });
    case Activation::kRelu: return with([](Floats x) { return relu(x); });
    case Activation::kRelu6: return with([](Floats x) { return relu6(x); });
    case Activation::kLeakyRelu: return with([=](Floats x) { return leaky_relu(x, alpha); });
    case Activation::kElu: return with([](Floats x) { return elu(x); });
    case Activation::kSelu: return with([](Floats x) { return selu(x); });
    case Activation::kSigmoid: return with([](Floats x) { return sigmoid(x); });
    case Activation::kHardSigmoid: return with([](Floats x) { return hard_sigmoid(x); });
    case Activation::kTanh: return with([](Floats x) { return tanh(x); });
    case Activation::kSoftplus: return with([](Floats x) { return softplus(x); });
    case Activation::kSoftsign: return with([](Floats x) { return softsign(x); });
    case Activation::kSwish: return with([](Floats x) { return swish(x); });
    case Activation::kMish: return with([](Floats x) { return mish(x); });
    case Activation::kGelu: return with([](Floats x) { return gelu(x); });
    case Activation::kGeluNew: return with([](Floats x) { return gelu_new(x); });
    case Activation::kSin: return with([](Floats x) { return sin(x); });
  }
}

inline void apply_slopes(Matrix gradient, ConstMatrix slopes) {
  for (Index row = 0; row < gradient.rows; ++row) {
    for (Index column = 0; column < gradient.columns; column += kLanes) {
      const Floats slope = load(slopes.at(row, column));
      const Floats product = load(gradient.at(row, column)) * slope;
      const auto is_blocked = bits_of(slope) == bits_of(splat(kBlocked));
      store(gradient.at(row, column), is_blocked ? Floats{} : product);
    }
  }
}

inline void pull_back_tanh(Matrix gradient, ConstMatrix outputs) {
  for (Index row = 0; row < gradient.rows; ++row) {
    for (Index column = 0; column < gradient.columns; column += kLanes) {
      const Floats output = load(outputs.at(row, column));
      store(gradient.at(row, column),
            load(gradient.at(row, column)) * ((1 - output) * (1 + output)));
    }
  }
}

}  // namespace
}  // namespace mlpfit
