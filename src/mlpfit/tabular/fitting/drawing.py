"""Drawing the recipe's own nets. Each starts by predicting the mean, as its last kernel is zero."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from mlpfit.base.checks import whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.net.dense import Dense
from mlpfit.net.init import init
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_hidden_dropout, with_layer_weights

MEMBER = (96, 96)
"""The hidden layers of each net that a default fit averages."""
_WIDE_UNITS = 64
"""A narrower layer gets no dropout, unless the caller asks for some."""
NO_DROPOUT = 1e-30
"""It drops nothing, but lets a layer share its compiled code with those of any other rate."""


def listed(hidden: object) -> list[int | Dense]:
    """The option `hidden`, checked."""
    if isinstance(hidden, np.ndarray):
        hidden = hidden.tolist()
    if isinstance(hidden, Integral):
        hidden = [hidden]
    if not isinstance(hidden, Sequence) or isinstance(hidden, str):
        raise InputError(f"hidden is {quote(hidden)}, but must list the hidden layers' sizes.")
    return [
        entry if isinstance(entry, Dense) else whole(entry, f"hidden[{i}]")
        for i, entry in enumerate(hidden)
    ]


def draw(
    inputs: int, hidden: Sequence[int | Dense], last_bias: Doubles, dropout: float, seed: int
) -> Net:
    """The recipe's initializers are used for the draw only, so that a file need not list them."""
    layers, drawn = [], []
    for entry in hidden:
        if isinstance(entry, Dense):
            layers.append(entry)
            drawn.append(entry)
        else:
            rate = (dropout or NO_DROPOUT) if entry >= _WIDE_UNITS else 0
            layers.append(Dense(entry, "relu", dropout=rate))
            drawn.append(Dense(entry, "relu", kernel_initializer="he_normal"))
    last = Dense(len(last_bias))
    weights = init([inputs, *drawn, replace(last, kernel_initializer="zeros")], seed=seed).weights
    return Net([*layers, last], [*weights[:-1], (weights[-1].kernel, last_bias)])


def with_gains(net: Net, gains: Doubles) -> Net:
    """With each row of the first kernel at the size that `optimizing.drawn_gains` reads back."""
    kernel, bias = net.weights[0]
    sizes = np.sqrt(np.square(kernel, dtype=float).mean(1) / 2)
    return with_layer_weights(net, 0, kernel * (gains / sizes)[:, None], bias)


def with_dropout(net: Net, chosen: float | None) -> Net:
    """With the caller's rate, if there is one, in every hidden layer that is trained."""
    return net if chosen is None else with_hidden_dropout(net, chosen or NO_DROPOUT)


def as_shipped(net: Net) -> Net:
    """Without the rates that only stand for none."""
    layers = [replace(one, dropout=0) if one.dropout == NO_DROPOUT else one for one in net.layers]
    return net._replace(layers=layers)
