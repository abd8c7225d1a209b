"""One net that gives the mean of several, by running them side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from mlpfit.base.errors import InputError
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net

MAX_WEIGHTS = 50_000_000
_ADVICE = "Use predict(x).mean(axis=0) on the members instead."


def average(nets: Sequence[Net]) -> Net:
    """The nets must have the same layers. Plain ones give a plain one."""
    first, count = nets[0], len(nets)
    if count == 1:
        return first
    _check(first, count)
    layers: list[Dense] = []
    weights: list[tuple[Any, Any]] = []

    def add(kernel: Any, bias: Any, like: Dense) -> None:
        layers.append(Dense(len(bias), like.activation, residual=like.residual))
        weights.append((kernel, bias))

    inputs, *_, outputs = first.sizes
    if first.layers[0].residual:  # Each member needs a copy of the input to add to.
        add(np.tile(np.eye(inputs), count), np.zeros(inputs * count), Dense(1))
    for i, layer in enumerate(first.layers):
        kernels, biases = zip(*(net.weights[i] for net in nets), strict=True)
        if i == len(first.layers) - 1 and layer.activation == "linear" and not layer.residual:
            kernel = np.vstack(kernels, dtype=float) if layers else np.sum(kernels, 0, float)
            add(kernel / count, np.mean(biases, 0, float), layer)
            break
        add(block_diag(*kernels) if layers else np.hstack(kernels), np.concatenate(biases), layer)
    else:
        add(np.tile(np.eye(outputs) / count, (count, 1)), np.zeros(outputs), Dense(1))
    return Net(layers, weights)._encoded(first._encoding)


def _check(net: Net, count: int) -> None:
    for i, layer in enumerate(net.layers):
        if layer.activation in ("softmax", "log_softmax"):
            raise InputError(
                f"layers[{i}] has {layer.activation}, which would mix the members' units if they "
                f"shared a layer. {_ADVICE}"
            )
    widths = [count * size for size in net.sizes]
    widths[0] = widths[0] if net.layers[0].residual else net.sizes[0]
    if net.layers[-1].activation == "linear" and not net.layers[-1].residual:
        widths[-1] = net.sizes[-1]
    if (size := sum(map(int.__mul__, widths, widths[1:]))) > MAX_WEIGHTS:
        raise InputError(
            f"One net of these {count} members would be too large: {size:,} weights, mostly "
            f"zeros, where the limit is {MAX_WEIGHTS:,}. {_ADVICE}"
        )
