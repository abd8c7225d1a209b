"""One net that gives the mean of several, by running them side by side."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.net import graph
from mlpfit.net.dense import Dense, function_options
from mlpfit.net.net import Net, encoding_of, with_encoding

MAX_WEIGHTS = 50_000_000
_ADVICE = "Use predict(x).mean(axis=0) on the members instead."


def average(nets: Sequence[Net]) -> Net:
    """The nets must have the same layers. Plain ones give a plain one."""
    first, count = nets[0], len(nets)
    if count == 1:
        return first
    _check_operations(first)
    # The members can share their inputs, and the mean can be taken in their last weights, only
    # where nothing but those weights touches the values. Otherwise a layer is added for it.
    shares_inputs = graph.starts_with_affine(first.layers)
    averages_weights = graph.ends_with_affine(first.layers)
    _check_size(first.sizes, count, shares_inputs=shares_inputs, averages_weights=averages_weights)

    layers: list[Dense] = []
    weights: list[tuple[AnyArray, AnyArray]] = []
    inputs, *_, outputs = first.sizes
    if not shares_inputs:
        layers.append(Dense(inputs * count))
        weights.append((np.tile(np.eye(inputs), count), np.zeros(inputs * count)))
    for i, layer in enumerate(first.layers):
        kernels = [net.weights[i].kernel for net in nets]
        biases = [net.weights[i].bias for net in nets]
        reads_shared_inputs = shares_inputs and i == 0
        if averages_weights and i == len(first.layers) - 1:
            summing = np.sum(kernels, 0, float) if reads_shared_inputs else np.vstack(kernels)
            kernel, bias = summing.astype(float) / count, np.mean(biases, 0, float)
        else:
            kernel = np.hstack(kernels) if reads_shared_inputs else block_diag(*kernels)
            bias = np.concatenate(biases)
        layers.append(Dense(len(bias), **function_options(layer)))
        weights.append((kernel, bias))
    if not averages_weights:
        layers.append(Dense(outputs))
        weights.append((np.tile(np.eye(outputs) / count, (count, 1)), np.zeros(outputs)))
    return with_encoding(Net(layers, weights), encoding_of(first))


def _check_operations(net: Net) -> None:
    """Refuse any that would mix the units of different members, if they shared a layer."""
    for operation in graph.lower(net.layers):
        match operation:
            case graph.Affine() | graph.Fork() | graph.Join():
                pass
            case graph.Activation() if not operation.mixes_values:
                pass
            case _:
                refusal = graph.refusal(operation, net.layers, "one net of members side by side")
                raise InputError(f"{refusal} {_ADVICE}")


def _check_size(
    sizes: list[int], count: int, *, shares_inputs: bool, averages_weights: bool
) -> None:
    widths = [count * size for size in sizes]
    if shares_inputs:
        widths[0] = sizes[0]
    if averages_weights:
        widths[-1] = sizes[-1]
    size = sum(before * after for before, after in pairwise(widths))
    if size > MAX_WEIGHTS:
        raise InputError(
            f"One net of these {count} members would be too large: {size:,} weights, mostly "
            f"zeros, where the limit is {MAX_WEIGHTS:,}. {_ADVICE}"
        )
