// What an instruction set provides. `vector/routines.cc` is compiled once for each.
//
// Every routine gives each element the same operations in the same order, whatever the width of
// the vectors and however the result is cut into tasks. So neither the instruction set nor the
// number of threads changes a bit of any result.

#pragma once

#include <cstdint>
#include <string_view>

#include "matrix.h"

namespace mlpfit {

// out = left @ right, and then whichever of the other steps are asked for, in their order here.
struct Product {
  ConstMatrix left, right;
  Matrix out;
  const float* bias = nullptr;  // Added to every row.
  bool accumulates = false;     // Adds what `out` held before.
  bool rectifies = false;       // Applies relu.
  ConstMatrix gate = {};        // Gives zero wherever this padded matrix is not positive.
};

// out = normalized(input) * gain + offset, row by row. All but `input` are padded.
struct Normalization {
  ConstMatrix input;
  const float* gain;
  const float* offset;  // Null for an RMS norm, which does not take the mean off either.
  float epsilon;
  bool rectifies;  // Applies relu.
  Matrix out;
  // What the backward pass needs: the values before the gain, and 1 / deviation for each row.
  Matrix normalized, factors;
};

// The gradient by a norm's input. `accumulates` and `gate` are as in a `Product`.
struct NormGradient {
  ConstMatrix by_out, normalized, factors;
  const float* gain;
  bool centres;
  Matrix by_input;
  bool accumulates;
  ConstMatrix gate;
};

// The order is that of ELEMENTWISE in `kernel/library.py`.
enum class Activation : std::int32_t {
  kLinear,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kElu,
  kSelu,
  kSigmoid,
  kHardSigmoid,
  kTanh,
  kSoftplus,
  kSoftsign,
  kSwish,
  kMish,
  kGelu,
  kGeluNew,
  kSin,
};

// The data of a threefry key of JAX's.
struct Key {
  std::uint32_t first, second;
};

struct Dropout {
  Key key;
  std::uint32_t layer;  // Is folded into the key.
  float keep;           // The chance that a value is kept.
  Index first_row;      // Where in the batch the given rows begin.
};

// JAX's primitive threefry2x32, for `count` blocks.
struct Draw {
  struct {
    const std::uint32_t* words;
    bool is_shared;  // Whether one word stands for all.
  } given[4];        // The two halves of the keys, and those of the counters.
  std::uint32_t *first, *second;
  Index count;
};

struct Routines {
  void (*multiply)(const Product& product);
  void (*sum_rows)(ConstMatrix matrix, float* sums);  // One sum for each column.
  void (*sum_row_products)(ConstMatrix first, ConstMatrix second, float* sums);
  void (*copy)(ConstMatrix from, Matrix to);
  void (*add)(const float* from, float* to, Index count);
  void (*normalize)(const Normalization& norm);
  void (*pull_back_norm)(const NormGradient& norm);
  void (*draw)(const Draw& draw);

  // The matrices of these four are padded. `slopes` is the derivative of `values` by what they
  // were before they were activated. `activate` may be given none to write to.
  void (*activate)(Activation activation, float alpha, Matrix values, Matrix slopes);
  void (*drop)(const Dropout& dropout, Matrix values, Matrix slopes);
  void (*apply_slopes)(Matrix gradient, ConstMatrix slopes);
  void (*pull_back_tanh)(Matrix gradient, ConstMatrix outputs);
};

// Those of "avx512", "avx2" or "neon", or null if this build or this processor lacks them.
const Routines* find_routines(std::string_view instruction_set);

}  // namespace mlpfit
