"""The net that a table's fit starts from: a new one, the caller's, or a Superalgos tree's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from mlpfit.base.checks import whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Floats, Indices
from mlpfit.encoding.columns import Targets
from mlpfit.encoding.encoding import Encoding
from mlpfit.encoding.scaling import NO_UNITS, Scaling, TargetScaling
from mlpfit.encoding.spread import Spread
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.head import Head
from mlpfit.net.init import init
from mlpfit.net.net import Net, encoding_of, has_moved_biases, predict_in_doubles, with_encoding
from mlpfit.recipe.choices import TrainingChoices
from mlpfit.recipe.problem import Problem
from mlpfit.recipe.standardizing import Standardizer
from mlpfit.training.scaling import JUDGED_ROWS, SOME_SHARE

HIDDEN = (128, 128, 128)
_FEW_ROWS, _WIDE_UNITS = 8192, 64
"""Wide layers get dropout if rows are few. With more, it would only cost accuracy and time."""
_DROPOUT_FOR_CLASSES, _DROPOUT_FOR_NUMBERS = 0.25, 0.1
_TAKEN_AS_TRAINED = (
    "The net looks untrained, but predicts better than the mean, so it is continued."
)
_TAKEN_AS_NEW = (
    "The net predicts hardly better than the mean and its biases show no training, so it is taken "
    "as untrained: its weights start out on standardized numbers."
)
_RAW_TARGETS = (
    "The last layer cannot undo a scaling, so the targets are fitted in their own units. Unless "
    "they are near 1 in size, end in a plain linear layer."
)


@dataclass(frozen=True, eq=False)
class ScaledNet:
    """A net that takes and gives standardized numbers, with the way to and from raw ones."""

    net: Net
    """Its encoding has only the number of each target's classes, which its `Head` needs."""
    standardizer: Standardizer

    @classmethod
    def of(cls, net: Net, standardizer: Standardizer, counts: tuple[int, ...]) -> "ScaledNet":
        encoding = Encoding(outputs=Targets.numbered(counts) if counts else None)
        return cls(with_encoding(net, encoding), standardizer)

    def data(self, problem: Problem, rows: Indices) -> tuple[Floats, Floats]:
        x, y = self.standardizer.apply(problem, rows)
        return x, y[:, -self.net.sizes[-1] :]  # A lone output is the second of two classes.

    def to_state(self) -> dict[str, Any]:
        """Plain data for a pickle, in the layout that every release reads."""
        inputs, targets = self.standardizer.inputs, self.standardizer.targets
        standardizer = {
            "inputs": inputs and {"offset": inputs.offset, "scale": inputs.scale},
            "mean": targets.mean if targets else 0.0,
            "deviation": targets.deviation if targets else 1.0,
        }
        counts = encoding_of(self.net).class_counts
        return {"net": self.net, "standardizer": standardizer, "heads": counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ScaledNet":
        stored, inputs, targets = state["standardizer"], None, None
        if stored["inputs"] is not None:
            inputs = Scaling.of(stored["inputs"]["offset"], stored["inputs"]["scale"])
        if np.ndim(stored["mean"]):
            targets = TargetScaling(stored["mean"], stored["deviation"])
        return cls.of(state["net"], Standardizer(inputs, targets), state["heads"])


def start(
    origin: Net | Setup | None, problem: Problem, rows: Indices, choices: TrainingChoices
) -> tuple[ScaledNet, list[str]]:
    """The net, and notes on what was decided. Only these rows are learnt from."""
    notes = []
    if isinstance(origin, Setup):  # A tree has its own scalers, and no others.
        net, inputs = origin.net, None
        if origin.scale:
            inputs = Scaling.learn(origin.scale, Spread.of_rows(problem.x, rows))
        standardizer = Standardizer(inputs, None)
    else:
        net = origin or _fresh_net(problem, len(rows), choices)
        standardizer = Standardizer.learn(net, problem, rows)
        if standardizer.targets is None and not problem.targets.classes:
            notes.append(_RAW_TARGETS)
        is_trained = origin is not None
        if origin is not None and _looks_new(origin):
            is_trained = _predicts_something(origin, problem, rows)
            notes.append(_TAKEN_AS_TRAINED if is_trained else _TAKEN_AS_NEW)
        if is_trained:
            standardizer, net = standardizer.adopt(net)
    return ScaledNet.of(net, standardizer, problem.targets.class_counts), notes


def _looks_new(net: Net) -> bool:
    """Whether the net may be as it was drawn, and so suit standardized numbers as it is."""
    has_frozen_layer = not all(layer.trainable for layer in net.layers)
    encoding = encoding_of(net)
    has_been_scaled = encoding.scaling is not None or encoding.units != NO_UNITS
    return not (has_frozen_layer or has_moved_biases(net) or has_been_scaled)


def _predicts_something(net: Net, problem: Problem, rows: Indices) -> bool:
    rows = rows[:: len(rows) // JUDGED_ROWS + 1]
    head = Head.of(net.layers, problem.targets)
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out = predict_in_doubles(net, problem.x[rows])
        return head.share_explained(out, problem.y[rows][:, -head.outputs :]) > SOME_SHARE


def _fresh_net(problem: Problem, rows: int, choices: TrainingChoices) -> Net:
    """It starts by predicting the mean, as its last layer is zero."""
    dropout = _DROPOUT_FOR_CLASSES if problem.targets.classes else _DROPOUT_FOR_NUMBERS
    # The recipe's own initializers are used for the draw only, so that the file need not list them.
    layers, drawn = [], []
    for i, entry in enumerate(_listed(choices.hidden)):
        if isinstance(entry, Dense):
            layers.append(entry)
            drawn.append(entry)
            continue
        units = whole(entry, f"hidden[{i}]")
        is_dropped = rows < _FEW_ROWS and units >= _WIDE_UNITS
        layers.append(Dense(units, "relu", dropout=dropout if is_dropped else 0))
        drawn.append(replace(layers[-1], kernel_initializer="he_normal"))
    layers.append(Dense(problem.y.shape[1]))
    drawn.append(replace(layers[-1], kernel_initializer="zeros"))
    return Net(layers, init([problem.x.shape[1], *drawn], seed=choices.seed).weights)


def _listed(hidden: object) -> Sequence[object]:
    if isinstance(hidden, np.ndarray):
        hidden = hidden.tolist()
    if hidden is None:
        return HIDDEN
    if isinstance(hidden, Integral):
        return [hidden]
    if not isinstance(hidden, Sequence) or isinstance(hidden, str):
        raise InputError(f"hidden is {quote(hidden)}, but must list the hidden layers' sizes.")
    return hidden
