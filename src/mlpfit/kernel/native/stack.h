// A stack of Dense layers, and where its passes keep their numbers.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "matrix.h"
#include "routines.h"

namespace mlpfit {

// out = dropout(activation(in @ kernel + bias)), plus what its link brings. In a norm, the kernel
// is one row of gains for the normalized values, and only a norm that centres them has a bias.
// The fields are those of RECORD in `kernel/library.py`.
struct Layer {
  std::int32_t inputs, units;
  std::int32_t is_norm;
  float epsilon;
  std::int32_t has_bias;
  Activation activation;
  float alpha;               // Leaky relu's slope.
  std::int32_t drops;        // Whether dropout follows. A pass's `Masks` say how much.
  std::uint32_t number;      // That of the Dense which it is part of.
  std::int32_t link;         // It adds the input of the last so many layers, or nothing.
  std::int32_t starts_link;  // Whether any link adds this layer's input.

  Index kernel_rows() const { return is_norm ? 1 : inputs; }
  Index kernel_size() const { return kernel_rows() * units; }
  bool is_bare(Activation wanted) const { return activation == wanted && !drops && !link; }
  // A product or a norm applies a bare relu by itself, and its output tells its slope.
  bool is_bare_relu() const { return is_bare(Activation::kRelu); }
  bool needs_activating() const { return !is_bare_relu() && !is_bare(Activation::kLinear); }
  // A bare tanh's output tells its slope too, which halves the tape of RL's usual net.
  bool is_bare_tanh() const { return is_bare(Activation::kTanh); }
  bool needs_slopes() const { return needs_activating() && !is_bare_tanh(); }
};

using Layers = std::span<const Layer>;

// One layer's weights, or their gradients.
template <typename Float>
struct Weights {
  View<Float> kernel;
  Float* bias;  // Null if the layer has none.
};

// `take(size)` gives the next array: each layer's bias, if it has one, and then its kernel.
template <typename Float, typename Take>
std::vector<Weights<Float>> find_weights(Layers layers, Take take) {
  std::vector<Weights<Float>> weights;
  weights.reserve(layers.size());
  for (const Layer& layer : layers) {
    Float* const bias = layer.has_bias ? take(layer.units) : nullptr;
    Float* const kernel = take(layer.kernel_size());
    weights.push_back({{kernel, layer.kernel_rows(), layer.units, layer.units}, bias});
  }
  return weights;
}

// Cuts padded matrices off a piece of memory. Given none, it only measures.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  Matrix take(Index rows, Index columns) {
    // Rows that are an odd number of lines apart use all sets of the cache.
    const Index row_step = (divide_up(columns, kLine) | 1) * kLine;
    const Matrix matrix{memory_ ? memory_ + size_ : nullptr, rows, columns, row_step};
    size_ += rows * row_step;
    return matrix;
  }

  Index size() const { return size_; }

 private:
  float* memory_;
  Index size_ = 0;
};

// What the forward pass leaves of a layer for the backward pass.
struct Trace {
  Matrix output, slopes;
  Matrix normalized, factors;  // As in a `Normalization`.
};

// Where no backward pass follows, only dropout has a use for slopes.
inline std::vector<Trace> lay_out_traces(Layers layers, Index rows, bool is_tape, Arena& arena) {
  std::vector<Trace> tape;
  tape.reserve(layers.size());
  for (const Layer& layer : layers) {
    Trace& trace = tape.emplace_back();
    trace.output = arena.take(rows, layer.units);
    if (is_tape ? layer.needs_slopes() : layer.drops) trace.slopes = arena.take(rows, layer.units);
    if (layer.is_norm) trace.normalized = arena.take(rows, layer.units);
    if (layer.is_norm) trace.factors = arena.take(rows, 1);
  }
  return tape;
}

// For each layer, the gradient by its values before they are activated.
inline std::vector<Matrix> lay_out_deltas(Layers layers, Index rows, Arena& arena) {
  std::vector<Matrix> deltas;
  deltas.reserve(layers.size());
  for (const Layer& layer : layers) deltas.push_back(arena.take(rows, layer.units));
  return deltas;
}

}  // namespace mlpfit
