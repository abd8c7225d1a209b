"""Running a layer graph in NumPy."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Floats
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.graph import Activation, Affine, Fork, Join, Norm
from mlpfit.net.weights import Weights

Values = TypeVar("Values", Floats, Doubles)


class Forward:
    """The function that a stack of layers computes, given its weights."""

    __slots__ = ("_layers", "_operations")

    def __init__(self, layers: Sequence[Dense]) -> None:
        self._layers = layers
        self._operations = graph.lower(layers)

    def run(self, weights: Sequence[Weights], x: Values) -> Values:
        """Map `(in,)` or `(rows, in)` to the outputs, in the precision of `x`."""
        if x.ndim == 1 or len(x) == 1:
            return self._interpret(weights, x)
        # For some shapes of several rows, OpenBLAS reports an invalid value in vector lanes that it
        # discards. So NumPy gets to report one, in a second pass, only if the outputs hold a NaN.
        with np.errstate(invalid="ignore"):
            outputs = self._interpret(weights, x)
        if np.isnan(outputs).any():
            with np.errstate(over="ignore"):  # The first pass has reported that.
                self._interpret(weights, x)
        return outputs

    def _interpret(self, weights: Sequence[Weights], x: AnyArray) -> AnyArray:
        forked = {}
        for operation in self._operations:
            # One row takes microseconds, so types are compared here, not matched with `match`.
            if type(operation) is Affine:
                kernel, bias = weights[operation.layer]
                x = x.dot(kernel)
                x += bias
            elif type(operation) is Activation:
                x = operation.in_numpy(x)
            elif type(operation) is Norm:
                gain, offset = weights[operation.layer].norms[operation.role]
                x = operation.in_numpy(x)
                x *= gain
                x += offset
            elif type(operation) is Fork:
                forked[operation.layer] = x
            elif type(operation) is Join:
                x = forked.pop(operation.layer) + x
            else:
                raise graph.refusal(operation, self._layers, "NumPy prediction")
        return x
