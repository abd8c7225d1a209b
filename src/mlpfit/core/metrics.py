"""Metrics, as tallies of each batch that add up to the exact figure for the whole data."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlpfit.base.errors import InputError, quote
from mlpfit.base.hashing import hashable
from mlpfit.base.vocabulary import WithArguments, name_of
from mlpfit.core import losses
from mlpfit.core.losses import BINARY, CATEGORICAL, LOSSES, SPARSE, Loss, loss_name
from mlpfit.core.outputs import Outputs

Array = jax.Array
RESERVED = ("loss", "rows", "correct")


class Scored(NamedTuple):
    """A batch, as metrics see it. Sparse labels have been made one-hot."""

    y: Array
    out: Outputs
    loss: Loss
    mask: Array

    def total(self, values: Array) -> Array:
        """The sum over the real rows."""
        mask = self.mask.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.where(mask, values, 0).sum(0, dtype=jnp.float32)

    def is_binary(self) -> bool:
        return self.y.shape[-1] == 1 or loss_name(self.loss) == BINARY

    def decisions(self) -> tuple[Array, Array]:
        """The labels, and which outputs say yes."""
        if loss_name(self.loss) in ("hinge", "squared_hinge"):
            return self.y > 0, self.out.values > 0
        return self.y, losses.probabilities(self.loss, self.out) > 0.5


def accuracy(batch: Scored) -> Array:
    return (binary_accuracy if batch.is_binary() else categorical_accuracy)(batch)


def binary_accuracy(batch: Scored) -> Array:
    labels, yes = batch.decisions()
    return batch.total((labels == yes).mean(-1))


def categorical_accuracy(batch: Scored) -> Array:
    return batch.total(batch.y.argmax(-1) == batch.out.values.argmax(-1))


def crossentropy(batch: Scored) -> Array:
    name = BINARY if batch.is_binary() else SPARSE if batch.loss == SPARSE else CATEGORICAL
    return batch.total(losses.row_losses(name, batch.y, batch.out))


def precision(batch: Scored) -> Array:
    labels, yes = batch.decisions()
    return jnp.stack([batch.total((labels > 0.5) & yes).sum(), batch.total(yes).sum()])


def recall(batch: Scored) -> Array:
    labels, yes = batch.decisions()
    return jnp.stack([batch.total((labels > 0.5) & yes).sum(), batch.total(labels > 0.5).sum()])


def r2(batch: Scored) -> Array:
    # Measured from the first row, as float32 squares of 1e6 ± 1 would lose the whole variance.
    origin, away = batch.y[0], batch.y - batch.y[:1]
    sums = (batch.total(v) for v in (away, away**2, (batch.out.values - batch.y) ** 2))
    return jnp.stack([origin, *sums])


METRICS = replace(
    LOSSES,
    functions={
        "accuracy": accuracy,
        "binary_accuracy": binary_accuracy,
        "categorical_accuracy": categorical_accuracy,
        "precision": precision,
        "recall": recall,
        "r2": r2,
        "crossentropy": crossentropy,
        **LOSSES.functions,
    },
    aliases={
        "acc": "accuracy",
        "sparse_categorical_accuracy": "categorical_accuracy",
        "r2_score": "r2",
        "ce": "crossentropy",
        **LOSSES.aliases,
    },
)


@dataclass(frozen=True)
class Metric:
    key: str
    """Its name in a history."""
    spec: Loss
    as_typed: Loss
    """What gives this metric, and its key, when parsed again."""

    @property
    def is_accuracy(self) -> bool:
        return str(loss_name(self.spec)).endswith("accuracy")

    def tally(self, batch: Scored) -> Array:
        if callable(self.spec) or name_of(self.spec) in LOSSES.functions:
            return batch.total(losses.row_losses(self.spec, batch.y, batch.out))
        return METRICS.bind(self.spec)(batch)

    def figure(self, tallies: Any, rows: Any) -> Any:
        """Combine NumPy or JAX tallies `(epochs, steps, ...)` of `rows` `(epochs, steps)`."""
        if self.spec == "r2":
            return _r2_figure(tallies, rows[..., None])
        sums = tallies.sum(1)
        if self.spec in ("precision", "recall"):
            return sums[:, 0] / sums[:, 1].clip(1, None)
        return sums / rows.sum(1)


def _r2_figure(tallies: Any, rows: Any) -> Any:
    xp = tallies.__array_namespace__()
    origin, away, squares, errors = (tallies[:, :, i] for i in range(4))
    means = origin - origin[:, :1] + away / rows
    mean = (means * rows).sum(1, keepdims=True) / rows.sum(1, keepdims=True)
    spread = (squares - away**2 / rows + rows * (means - mean) ** 2).sum(1)
    errors, varies = errors.sum(1), spread > 0
    # As in scikit-learn, a constant target scores 1 if it is met exactly and 0 if not.
    return xp.where(varies, 1 - errors / xp.where(varies, spread, 1), errors == 0).mean(-1)


def parse_metrics(given: Any) -> tuple[Metric, ...]:
    if isinstance(given, str | Mapping) or callable(given):
        given = [given]
    if not isinstance(given, list | tuple):
        raise InputError(f"metrics is {quote(given)}, but must be a list of names or functions.")
    metrics = [_parse_metric(entry, f"metrics[{i}]") for i, entry in enumerate(given)]
    times, seen = Counter(metric.key for metric in metrics), Counter[str]()
    for i, metric in enumerate(metrics):
        if times[metric.key] > 1:
            metrics[i] = replace(metric, key=f"{metric.key}_{seen[metric.key]}")
            seen[metric.key] += 1
    return tuple(metrics)


def check_key(key: Any, place: str) -> str:
    if not isinstance(key, str) or key in RESERVED or key.startswith("val_"):
        raise InputError(
            f"{place} is called {quote(key)}, but needs a name that is not "
            f"{', '.join(RESERVED)} and does not start with val_."
        )
    return key


def _parse_metric(entry: str | Mapping[str, Any] | Callable[..., Any], place: str) -> Metric:
    if callable(entry):
        key = getattr(getattr(entry, "func", entry), "__name__", type(entry).__name__)
        return Metric(check_key(key, place), hashable(entry), hashable(entry))
    spec = METRICS.parse(entry, place)
    key = name_of(entry)
    return Metric(key, spec, key if isinstance(spec, str) else WithArguments({**spec, "name": key}))
