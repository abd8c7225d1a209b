"""One net that gives the mean of several, by running them side by side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.net import graph
from mlpfit.net.affine import UNSCALED, Scaling, fold
from mlpfit.net.dense import Dense, function_options
from mlpfit.net.net import Net
from mlpfit.training.sweep import mixing

MAX_WEIGHTS = 50_000_000
_ADVICE = "Use predict(x).mean(axis=0) on the members instead."
Pair = tuple[AnyArray, AnyArray]
"""A kernel and a bias."""


def average(nets: Sequence[Net]) -> Net:
    """The nets must have the same layers, but not the same scaling. Plain ones give a plain one."""
    first, count = nets[0], len(nets)
    if count == 1:
        return first
    own_layers, link = _before_link(first)
    _check_operations(own_layers)
    # The members can share their inputs, and the mean can be taken in their last weights, only
    # where nothing but those weights touches the values. Otherwise layers are added for it.
    shares_inputs = graph.starts_with_affine(own_layers)
    averages_weights = graph.ends_with_affine(own_layers) and not link
    inputs, *_, outputs = first.sizes
    size = _size(first.sizes, count, shares_inputs=shares_inputs, averages_weights=averages_weights)
    _check_size(count, size + (mixing.weights_needed(count, outputs) if link else 0))

    each: list[list[Pair]] = [[(kernel, bias) for kernel, bias in net.weights] for net in nets]
    if not shares_inputs:
        own_layers = [Dense(inputs), *own_layers]
        each = [[(np.eye(inputs), np.zeros(inputs)), *own] for own in each]
    scalings = [net._encoding.scaling for net in nets]
    scaling = scalings[0]
    if len(set(scalings)) > 1:
        scaling = _common_scaling([own for own in scalings if own])
        own_layers[0] = replace(own_layers[0], use_bias=True)
        for own, old in zip(each, scalings, strict=True):
            kernel, bias = own[0]
            to_own = scaling.inverse().then(old or UNSCALED)
            own[0] = fold(kernel.astype(float), bias, before=to_own)

    layers: list[Dense] = []
    weights: list[Pair] = []
    for i, layer in enumerate(own_layers):
        kernels, biases = zip(*(own[i] for own in each), strict=True)
        if averages_weights and i == len(own_layers) - 1:
            summing = np.sum(kernels, 0, float) if i == 0 else np.vstack(kernels)
            kernel, bias = summing.astype(float) / count, np.mean(biases, 0, float)
        else:
            kernel = np.hstack(kernels) if i == 0 else block_diag(*kernels)
            bias = np.concatenate(biases)
        layers.append(Dense(len(bias), **function_options(layer)))
        weights.append((kernel, bias))
    for layer, kernel in [] if averages_weights else _mean_of_outputs(count, outputs, link):
        layers.append(layer)
        weights.append((kernel, np.zeros(layer.units)))
    return Net(layers, weights)._replace(encoding=replace(first._encoding, scaling=scaling))


def _before_link(net: Net) -> tuple[list[Dense], str | None]:
    """The layers without a last activation that has to come after the mean, and its name.

    A softmax would mix the members. After a table's sigmoids, a linear mean would pass for logits.
    """
    layers = list(net.layers)
    last = graph.lower(layers)[-1]
    if isinstance(last, graph.Activation) and (
        last.mixes_values or (last.name == "sigmoid" and net._head.is_exclusive)
    ):
        return [*layers[:-1], replace(layers[-1], activation="linear")], last.name
    return layers, None


def _mean_of_outputs(count: int, outputs: int, link: str | None) -> mixing.Layers:
    if link == "sigmoid":
        return mixing.mean_of_sigmoids(count, outputs)
    if link:
        return mixing.mean_of_softmaxes(count, outputs, link)
    return [(Dense(outputs), np.tile(np.eye(outputs) / count, (count, 1)))]


def _common_scaling(scalings: Sequence[Scaling]) -> Scaling:
    """Each input as the first member scales it for which it varied, so that none is lost."""
    offsets, scales = np.array([(own.offset, own.scale) for own in scalings]).transpose(1, 0, 2)
    chosen = (scales != 0).argmax(0), np.arange(scales.shape[1])
    return Scaling(offsets[chosen], scales[chosen])


def _check_operations(layers: Sequence[Dense]) -> None:
    """Refuse any that would mix the units of different members, if they shared a layer."""
    for operation in graph.lower(layers):
        match operation:
            case graph.Affine() | graph.Fork() | graph.Join():
                pass
            case graph.Activation() if not operation.mixes_values:
                pass
            case _:
                refusal = graph.refusal(operation, layers, "one net of members side by side")
                raise InputError(f"{refusal} {_ADVICE}")


def _size(sizes: list[int], count: int, *, shares_inputs: bool, averages_weights: bool) -> int:
    widths = [count * size for size in sizes]
    if shares_inputs:
        widths[0] = sizes[0]
    if averages_weights:
        widths[-1] = sizes[-1]
    return sum(before * after for before, after in pairwise(widths))


def _check_size(count: int, size: int) -> None:
    if size > MAX_WEIGHTS:
        raise InputError(
            f"One net of these {count} members would be too large: {size:,} weights, mostly "
            f"zeros, where the limit is {MAX_WEIGHTS:,}. {_ADVICE}"
        )
