// The passes of a stack over one batch. They know nothing of XLA, and keep no state.

#pragma once

#include <span>

#include "stack.h"
#include "team.h"

namespace mlpfit {

// What decides the masks of dropout. A stack in which no layer drops needs neither.
struct Masks {
  Key key;
  std::span<const float> keeps;  // For each layer, the chance that a value is kept.
};

// What every pass is given.
struct Pass {
  const Routines& routines;
  Layers layers;
  std::span<const Weights<const float>> weights;
  ConstMatrix x;
  Masks masks;
};

// The gradients that are wanted, and where to put them. What is empty is not computed.
struct Gradients {
  Matrix x;
  std::span<const Weights<float>> weights;
};

bool is_finite(std::span<const float> values);

// These count floats. The first stops growing at a few hundred rows.
Index inference_size(Layers layers, Index rows);
Index tape_size(Layers layers, Index rows);
Index scratch_size(Layers layers, Index rows);

// Only the outputs. `memory` has `inference_size` floats for each thread of the team.
void infer(const Pass& pass, Matrix out, float* memory, const Team& team);

// The same outputs, and a tape of `tape_size` floats for `backward`.
void forward(const Pass& pass, Matrix out, float* tape, const Team& team);

// `by_out` is the gradient by the outputs, and `scratch` has `scratch_size` floats.
void backward(const Pass& pass, float* tape, ConstMatrix by_out, const Gradients& gradients,
              float* scratch, const Team& team);

}  // namespace mlpfit
