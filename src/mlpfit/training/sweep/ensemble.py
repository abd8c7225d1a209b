"""One net that gives the mean of several, by running them side by side."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Doubles
from mlpfit.net import graph
from mlpfit.net.affine import UNSCALED, Scaling, fold
from mlpfit.net.dense import Dense, function_options
from mlpfit.net.net import Net

MAX_WEIGHTS = 50_000_000
_ADVICE = "Use predict(x).mean(axis=0) on the members instead."
Pair = tuple[AnyArray, AnyArray]
"""A kernel and a bias."""
Layers = list[tuple[Dense, Doubles]]
"""Layers that are added for the mean, each with its kernel. None has a bias."""
_UNITS_A_LOGIT = 2.5
"""The units for each logit in a layer of the mean: two carry it through, and the rest add."""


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
    widths = [count * size for size in first.sizes]
    if shares_inputs:
        widths[0] = inputs
    if averages_weights:
        widths[-1] = outputs
    size = sum(before * after for before, after in pairwise(widths))
    if link:  # About as many as the layers for its mean have.
        size += int((_UNITS_A_LOGIT * count * outputs) ** 2 * (math.ceil(math.log2(outputs)) + 1))
    if size > MAX_WEIGHTS:
        raise InputError(
            f"One net of these {count} members would be too large: {size:,} weights, mostly "
            f"zeros, where the limit is {MAX_WEIGHTS:,}. {_ADVICE}"
        )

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


def _mean_of_outputs(count: int, outputs: int, link: str | None) -> Layers:
    if link == "sigmoid":
        return _mean_of_sigmoids(count, outputs)
    if link:
        return _mean_of_softmaxes(count, outputs, link)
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


def _mean_of_softmaxes(members: int, classes: int, activation: str) -> Layers:
    """`activation` is "softmax" or "log_softmax". The inputs are each member's logits in turn."""
    logits = np.eye(members * classes)
    layers, normalizers, logits = _log_sum_exp(logits.reshape(-1, members, classes), logits)
    logarithms = logits.reshape(-1, members, classes) - normalizers[..., None]
    if activation == "log_softmax":
        return [*layers, (Dense(classes), logarithms.mean(1))]
    more, sums, _ = _log_sum_exp(logarithms.transpose(0, 2, 1), logits[:, :0])
    return [*layers, *more, (Dense(classes, "softmax"), sums)]


def _mean_of_sigmoids(members: int, outputs: int) -> Layers:
    """They end in a sigmoid, of `log(sum(p)) - log(sum(1 - p))`."""
    logits = np.eye(members * outputs)
    both_ways = np.hstack([-logits, logits])  # Their softplus is -log(p) and -log(1 - p).
    units = both_ways.shape[1]
    logarithms = -np.eye(units).reshape(units, 2, members, outputs).transpose(0, 1, 3, 2)
    layers, sums, _ = _log_sum_exp(logarithms.reshape(units, -1, members), np.empty((units, 0)))
    odds = sums[:, :outputs] - sums[:, outputs:]
    return [(Dense(units, "softplus"), both_ways), *layers, (Dense(outputs, "sigmoid"), odds)]


def _log_sum_exp(terms: Doubles, carried: Doubles) -> tuple[Layers, Doubles, Doubles]:
    """The layers that reduce `terms`, which is `(inputs, sums, terms)`, over its last axis.

    Beside them are the sums, and the `carried` values as they are after those layers. A value is
    kept as the column of weights that gives it from the latest layer's outputs.

    `log(e^a + e^b)` is `a + softplus(b - a)`, and `a` is `softplus(a) - softplus(-a)`. So softplus
    layers can add in pairs until each member has its own normalizer, and then across the members.
    """
    layers = []
    while terms.shape[2] > 1:
        inputs, sums, count = terms.shape
        firsts, seconds = terms[..., ::2], terms[..., 1::2]
        through = np.hstack([carried, firsts.reshape(inputs, -1)])
        differences = (seconds - firsts[..., : count // 2]).reshape(inputs, -1)
        kernel = np.hstack([through, -through, differences])
        units, passed = kernel.shape[1], through.shape[1]
        layers.append((Dense(units, "softplus"), kernel))

        ups, downs, rises = np.hsplit(np.eye(units), [passed, 2 * passed])
        carried, firsts = np.hsplit(ups - downs, [carried.shape[1]])
        terms = firsts.reshape(units, sums, -1)
        terms[..., : count // 2] += rises.reshape(units, sums, -1)
    return layers, terms[..., 0], carried
