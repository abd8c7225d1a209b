"""Layers that give the mean of several softmaxes or sigmoids, from all their logits side by side.

A softmax over those would mix the members. But `log(e^a + e^b)` is `a + softplus(b - a)`, and `a`
is `softplus(a) - softplus(-a)`. So a few softplus layers can add in pairs until each member has its
own normalizer, and then do the same across the members.

A value is kept here as the column of weights that gives it from the latest layer's outputs.
"""

import math

import numpy as np

from mlpfit.base.types import Doubles
from mlpfit.net.dense import Dense

Layers = list[tuple[Dense, Doubles]]
"""Each with its kernel. None has a bias."""
_UNITS_A_LOGIT = 2.5
"""In a typical layer: two carry it through, and the rest are its share of the sums."""


def mean_of_softmaxes(members: int, classes: int, activation: str) -> Layers:
    """`activation` is "softmax" or "log_softmax". The inputs are each member's logits in turn."""
    logits = np.eye(members * classes)
    layers, normalizers, logits = _log_sum_exp(logits.reshape(-1, members, classes), logits)
    logarithms = logits.reshape(-1, members, classes) - normalizers[..., None]
    if activation == "log_softmax":
        return [*layers, (Dense(classes), logarithms.mean(1))]
    more, sums, _ = _log_sum_exp(logarithms.transpose(0, 2, 1), logits[:, :0])
    return [*layers, *more, (Dense(classes, "softmax"), sums)]


def mean_of_sigmoids(members: int, outputs: int) -> Layers:
    """They end in a sigmoid, of `log(sum(p)) - log(sum(1 - p))`."""
    logits = np.eye(members * outputs)
    both_ways = np.hstack([-logits, logits])  # Their softplus is -log(p) and -log(1 - p).
    units = both_ways.shape[1]
    logarithms = -np.eye(units).reshape(units, 2, members, outputs).transpose(0, 1, 3, 2)
    layers, sums, _ = _log_sum_exp(logarithms.reshape(units, -1, members), np.empty((units, 0)))
    odds = sums[:, :outputs] - sums[:, outputs:]
    return [(Dense(units, "softplus"), both_ways), *layers, (Dense(outputs, "sigmoid"), odds)]


def weights_needed(members: int, classes: int) -> int:
    """About how many those layers have."""
    return int((_UNITS_A_LOGIT * members * classes) ** 2 * (math.ceil(math.log2(classes)) + 1))


def _log_sum_exp(terms: Doubles, carried: Doubles) -> tuple[Layers, Doubles, Doubles]:
    """The layers that reduce `terms`, which is `(inputs, sums, terms)`, over its last axis.

    Beside them are the sums, and the `carried` values as they are after those layers.
    """
    layers = []
    while terms.shape[2] > 1:
        inputs, sums, count = terms.shape
        firsts, seconds = terms[..., ::2], terms[..., 1::2]
        through = np.hstack([carried, firsts.reshape(inputs, -1)])
        gaps = (seconds - firsts[..., : count // 2]).reshape(inputs, -1)
        kernel = np.hstack([through, -through, gaps])
        units, passed = kernel.shape[1], through.shape[1]
        layers.append((Dense(units, "softplus"), kernel))

        ups, downs, rises = np.hsplit(np.eye(units), [passed, 2 * passed])
        carried, firsts = np.hsplit(ups - downs, [carried.shape[1]])
        terms = firsts.reshape(units, sums, -1)
        terms[..., : count // 2] += rises.reshape(units, sums, -1)
    return layers, terms[..., 0], carried
