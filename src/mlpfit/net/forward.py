"""Running a layer graph in NumPy."""

from collections.abc import Callable, Sequence
from itertools import takewhile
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
            return self._interpret(weights, x, self._operations)
        # For some shapes of several rows, OpenBLAS reports an invalid value in vector lanes that it
        # discards. So NumPy gets to report one, in a second pass, only if the outputs hold a NaN.
        with np.errstate(invalid="ignore"):
            outputs = self._interpret(weights, x, self._operations)
        if np.isnan(outputs).any():
            with np.errstate(over="ignore"):  # The first pass has reported that.
                self._interpret(weights, x, self._operations)
        return outputs

    def varying(self, weights: Sequence[Weights], x: Floats) -> Callable[[slice, Floats], Floats]:
        """A function that gives the outputs for rows `x` with other values for some inputs.

        It computes only the units that those inputs reach, so that to vary each input in turn
        takes time that is linear in their number, also behind a table's frozen layers.
        """
        first = list(takewhile(_acts_by_unit, self._operations))
        values = [x]
        for operation in first:
            values.append(self._interpret(weights, values[-1], [operation]))

        def run(inputs: slice, new: Floats) -> Floats:
            units, done = np.arange(inputs.start, inputs.stop), 0
            while done < len(first) and len(units) < values[done].shape[1]:
                operation = first[done]
                if isinstance(operation, Activation):
                    new = operation.in_numpy(new)
                else:
                    kernel, change = (
                        weights[operation.layer].kernel[units],
                        new - values[done][:, units],
                    )
                    units = np.flatnonzero(kernel.any(0))
                    new = values[done + 1][:, units] + change @ kernel[:, units]
                done += 1
            whole = values[done].copy()
            whole[:, units] = new
            return self._interpret(weights, whole, self._operations[done:])

        return run

    def _interpret(
        self, weights: Sequence[Weights], x: AnyArray, operations: Sequence[graph.Operation]
    ) -> AnyArray:
        forked = {}
        for operation in operations:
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


def _acts_by_unit(operation: graph.Operation) -> bool:
    """Whether a change in one value leaves alone all that its weights do not reach."""
    is_elementwise = isinstance(operation, Activation) and not operation.mixes_values
    return is_elementwise or isinstance(operation, Affine)
