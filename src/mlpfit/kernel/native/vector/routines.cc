// Compiled once for each instruction set, with its flags, MLPFIT_LANES and MLPFIT_ROUTINES.

#include "../routines.h"

#include "activations.h"
#include "dropout.h"
#include "norms.h"
#include "product.h"
#include "sums.h"
#include "threefry.h"

namespace mlpfit {

extern const Routines MLPFIT_ROUTINES = {
    .multiply = multiply,
    .sum_rows = sum_rows,
    .sum_row_products = sum_row_products,
    .copy = copy,
    .add = add,
    .normalize = normalize,
    .pull_back_norm = pull_back_norm,
    .draw = draw,
    .activate = activate,
    .drop = drop,
    .apply_slopes = apply_slopes,
    .pull_back_tanh = pull_back_tanh,
};

}  // namespace mlpfit
