"""The choices that `fit_table` and the estimators make for their users."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from mlpfit.base.checks import below_one, count, non_negative, optional, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.base.vocabulary import name_of
from mlpfit.core.learning import Scheduled
from mlpfit.core.losses import CATEGORICAL, LOSSES, SPARSE, Loss
from mlpfit.core.metrics import Metric, parse_metrics
from mlpfit.encoding.encoding import NO_ENCODING
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.init import init
from mlpfit.net.net import Net
from mlpfit.recipe import optimizing as tabular
from mlpfit.recipe.standardizing import Standardizer
from mlpfit.training.trainer import Trainer

HIDDEN = (128, 128, 128)
_LR, _LR_BATCH = 0.05, 256
"""Smaller batches are noisier, so their rate falls with the root of their size."""
_FEW_ROWS, _WIDE_UNITS = 8192, 64
"""Wide layers get dropout if rows are few. With more, it would only cost accuracy and time."""
_DROPOUT_FOR_CLASSES, _DROPOUT_FOR_NUMBERS = 0.25, 0.1
_STEPS, _EPOCHS = 4000, (40, 256)
_MOST_STEPS = 100_000
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.1, 20_000
_SPLITTING = 0x7370
_DISTANCES = ("mean_squared_error", "mean_absolute_error", "huber", "logcosh")
"""The losses that still make sense of standardized targets."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """A starting net for standardized numbers, and the raw numbers that it will be fitted to."""

    net: Net
    standardizer: Standardizer
    x: Doubles
    y: Doubles
    heads: tuple[int, ...]
    trainer_options: dict[str, Any] = field(default_factory=dict)
    fit_options: dict[str, Any] = field(default_factory=dict)
    """These two come before the usual choices, and after the caller's."""

    def trainer(self, options: dict[str, Any], batch_size: int, steps: int | None) -> Trainer:
        """Options that are None are chosen. Without a number of steps, the rate is steady."""
        given = _given(self.trainer_options) | _given(options)
        if self.heads and "loss" in given and _is_sparse(given["loss"]):
            given["loss"] = CATEGORICAL  # The same loss, for the one-hot labels that `y` holds.
        if "optimizer" not in given:
            given["optimizer"] = tabular.adam_with_gains
            if not callable(lr := given.get("lr", _LR * min(1, batch_size / _LR_BATCH) ** 0.5)):
                lr = non_negative(lr, "lr")
                given["lr"] = Scheduled(tabular.warm_cosine, (lr, steps)) if steps else lr / 4
        loss = given.pop("loss") if "loss" in given else _loss(self.net, self.heads)
        if np.ndim(self.standardizer.mean):
            if callable(loss) or name_of(LOSSES.parse(loss, "loss")) not in _DISTANCES:
                loss = self._in_raw_units(*parse_metrics(loss))
            given["metrics"] = list(
                map(self._in_raw_units, parse_metrics(given.get("metrics", ())))
            )
        return Trainer(self.net, loss=loss, **given)

    def train(
        self, rows: Indices, held_out: Indices, fit: dict[str, Any], options: dict[str, Any]
    ) -> Trainer:
        """`fit` has options of `Trainer.fit`, and `options` those of `Trainer`."""
        fit = self.fit_options | _given(fit)
        batch_size = whole(fit.setdefault("batch_size", batch_size_for(len(rows))), "batch_size")
        each = math.ceil(len(rows) / batch_size)
        epochs = count(fit.setdefault("epochs", _epochs(each)), "epochs")
        if len(held_out):
            fit["validation_data"] = self.data(held_out)
            fit.setdefault("patience", epochs)
        trainer = self.trainer(options, batch_size, epochs * each)
        trainer.fit(*self.data(rows), **fit)
        return trainer

    def data(self, rows: Indices) -> tuple[Floats, Floats]:
        x, y = self.standardizer.data(self.x, self.y, rows)
        return x, y[:, -self.net.sizes[-1] :]  # One sigmoid gives the second of two classes.

    def _in_raw_units(self, metric: Metric) -> Loss:
        if not callable(metric.spec) and name_of(metric.spec) not in LOSSES.functions:
            return metric.as_typed
        mean, deviation = map(tuple, (self.standardizer.mean, self.standardizer.deviation))
        return tabular.InRawUnits(metric.spec, mean, deviation, metric.key)


def fresh(
    x: Doubles, y: Doubles, heads: tuple[int, ...], rows: Indices, hidden: Any, seed: int | None
) -> Recipe:
    """The net starts by predicting the mean, as its last layer is zero."""
    hidden = hidden.tolist() if isinstance(hidden, np.ndarray) else hidden
    hidden = HIDDEN if hidden is None else [hidden] if isinstance(hidden, Integral) else hidden
    if not isinstance(hidden, Sequence) or isinstance(hidden, str):
        raise InputError(f"hidden is {quote(hidden)}, but must list the hidden layers' sizes.")
    dropout = (_DROPOUT_FOR_CLASSES if heads else _DROPOUT_FOR_NUMBERS) * (len(rows) < _FEW_ROWS)

    def relu(units: int) -> Dense:
        return Dense(units, "relu", dropout=dropout * (units >= _WIDE_UNITS))

    kept = [
        layer if isinstance(layer, Dense) else relu(whole(layer, f"hidden[{i}]"))
        for i, layer in enumerate(hidden)
    ]
    drawn = [
        layer if layer is given else replace(layer, kernel_initializer="he_normal")
        for layer, given in zip(kept, hidden, strict=True)
    ]
    last = Dense(y.shape[1], kernel_initializer="zeros")
    net = Net([*kept, Dense(last.units)], init([x.shape[1], *drawn, last], seed=seed).weights)
    standardizer, net = Standardizer.fresh(net, x, y, rows, classifies=bool(heads))
    return Recipe(net, standardizer, x, y, heads)


def continuing(x: Doubles, y: Doubles, heads: tuple[int, ...], rows: Indices, net: Net) -> Recipe:
    """A net keeps its function, unless it is plainly untrained and so was drawn for unit inputs."""
    has_biases = any(bias.any() for _, bias in net.weights)
    is_untrained = not has_biases and all(
        layer.use_bias and layer.trainable for layer in net.layers
    )
    is_untrained &= net._encoding.scaling is None
    prepare = Standardizer.fresh if is_untrained else Standardizer.continuing
    standardizer, net = prepare(net, x, y, rows, classifies=bool(heads))
    return Recipe(net, standardizer, x, y, heads)


def described(
    x: Doubles, y: Doubles, heads: tuple[int, ...], rows: Indices, setup: Setup
) -> Recipe:
    """As a Superalgos tree has it: its scalers and no others, its optimizer and its loss."""
    fit = dict(setup.fit_options)
    standardizer = Standardizer.of_inputs(fit.pop("scale", None), x, rows)
    net = setup.net._encoded(NO_ENCODING)
    return Recipe(net, standardizer, x, y, heads, setup.trainer_options, fit)


def batch_size_for(rows: int) -> int:
    """One of few sizes, so that tables of similar length share compiled code."""
    return 32 if rows < 1024 else 128 if rows < 8192 else 256 if rows < 2**19 else 1024


def split(
    y: Doubles, heads: tuple[int, ...], share: Any, seed: int | None
) -> tuple[Indices, Indices]:
    """Training and validation rows. Classes keep their shares, and one row at least to train on."""
    rows = len(y)
    if share is None:
        wanted = min(math.ceil(_VALIDATION_SHARE * rows), _MOST_VALIDATION_ROWS)
    else:
        wanted = math.ceil(round(below_one(share, "validation_split") * rows, 6))
    entropy = np.random.SeedSequence(optional(count)(seed, "seed"), spawn_key=(_SPLITTING,))
    order = np.random.default_rng(entropy).permutation(rows)
    classes = y[order, : heads[0]].argmax(1) if heads else np.zeros(rows)
    order, classes = order[np.argsort(classes, kind="stable")], np.sort(classes)
    spare = np.delete(order, np.flatnonzero(np.diff(classes, prepend=-1)))
    if share and not len(spare):
        raise InputError(f"validation_split {share} of {rows} rows leaves none to validate on.")
    wanted = min(wanted, len(spare))
    held_out = spare[((np.arange(wanted) + 0.5) * len(spare) / max(1, wanted)).astype(int)]
    return np.setdiff1d(order, held_out), np.sort(held_out)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _is_sparse(loss: Any) -> bool:
    return not callable(loss) and LOSSES.parse(loss, "loss") == SPARSE


def _epochs(steps_each: int) -> int:
    wanted = int(np.clip(math.ceil(_STEPS / steps_each), *_EPOCHS))
    return max(2, min(wanted, _MOST_STEPS // steps_each))


def _loss(net: Net, heads: tuple[int, ...]) -> Any:
    activation = net.layers[-1].activation
    if not heads:
        return "mse"
    if activation == "sigmoid":
        return "binary_crossentropy"
    if activation in ("softmax", "log_softmax") and len(heads) == 1:
        return "categorical_crossentropy"
    if activation != "linear":
        raise InputError(f"A last layer with {activation} cannot give these classes' chances.")
    return tabular.CrossEntropy(heads)
