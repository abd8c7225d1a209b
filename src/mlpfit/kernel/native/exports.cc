// What Python calls directly: prediction on NumPy's arrays, and a few questions.

#include <cstdlib>
#include <memory>
#include <vector>

#include "passes.h"

namespace mlpfit {
namespace {

// Rows are checked in runs of this many, while they are in the cache.
constexpr Index kCheckedRows = 768;

bool has_finite_rows(ConstMatrix matrix) {
  return is_finite({matrix.data, static_cast<std::size_t>(matrix.rows * matrix.columns)});
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const Routines* mlpfit_routines(const char* instruction_set) {
  return find_routines(instruction_set);
}

extern "C" Index mlpfit_inference_size(const Layer* layers, Index depth, Index rows) {
  return inference_size(Layers(layers, depth), rows);
}

extern "C" Index mlpfit_tape_size(const Layer* layers, Index depth, Index rows) {
  return tape_size(Layers(layers, depth), rows);
}

extern "C" Index mlpfit_scratch_size(const Layer* layers, Index depth, Index rows) {
  return scratch_size(Layers(layers, depth), rows);
}

// `plan` is the address of the routines, the numbers of layers and of arrays of weights, each
// array's distance from `origin`, and the layers. It gives 0 if an input or an output is not
// finite, or if there is no memory to work in.
extern "C" int mlpfit_predict(const std::uintptr_t* plan, const void* origin, const float* x,
                              int rows, float* out) {
  const Routines& routines = *reinterpret_cast<const Routines*>(plan[0]);
  const std::uintptr_t* distance = plan + 3;
  const Layers layers(reinterpret_cast<const Layer*>(distance + plan[2]), plan[1]);
  const auto weights = find_weights<const float>(layers, [&](Index) {
    return reinterpret_cast<const float*>(reinterpret_cast<std::uintptr_t>(origin) + *distance++);
  });
  const Index bytes = inference_size(layers, rows) * sizeof(float);
  const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(64, bytes), std::free);
  if (!memory) return 0;

  const Index inputs = layers.front().inputs, outputs = layers.back().units;
  const ConstMatrix all_x{x, rows, inputs, inputs};
  const Matrix all_out{out, rows, outputs, outputs};
  for (Index start = 0; start < rows; start += kCheckedRows) {
    const Range run{start, least(start + kCheckedRows, rows)};
    const Pass pass{routines, layers, weights, all_x.rows_in(run), {}};
    if (!has_finite_rows(pass.x)) return 0;
    infer(pass, all_out.rows_in(run), static_cast<float*>(memory.get()), {});
    if (!has_finite_rows(all_out.rows_in(run))) return 0;
  }
  return 1;
}

#pragma GCC visibility pop

}  // namespace mlpfit
