"""Metrics, as tallies of each batch that add up to the exact figure for the whole data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mlpfit.base.checks import WithArguments, name_of
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray
from mlpfit.core import losses
from mlpfit.core.functions import hashable, name_of_function
from mlpfit.core.losses import BINARY, CATEGORICAL, LOSSES, SPARSE, Batched, Loss, loss_name
from mlpfit.net.head import Head, Outputs

RESERVED = ("loss", "rows", "correct")
_SIGNED = ("hinge", "squared_hinge")
"""The losses whose labels are -1 and 1."""
_CATEGORICAL = (CATEGORICAL, SPARSE, "categorical_hinge")


class Scored(NamedTuple):
    """A batch, as metrics see it. Sparse labels have been made one-hot."""

    y: Batched
    out: Outputs
    head: Head
    loss: Loss
    mask: Bool[Array, " batch"]
    """Which rows count: those that are not padding, and not of weight 0."""

    def total(self, values: Array) -> Array:
        """The sum over the rows that count."""
        mask = self.mask.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.where(mask, values, 0).sum(0, dtype=jnp.float32)

    def total_loss(self, loss: Loss) -> Array:
        return self.total(losses.row_losses(loss, self.y, self.out, self.head))

    def of_central_outputs(self) -> "Scored":
        """With one output for each target."""
        if losses.outputs_a_target(self.loss) == 1:
            return self
        out = jax.tree.map(partial(losses.central, self.loss), self.out)
        return self._replace(out=out, head=replace(self.head, outputs=self.y.shape[1]))

    def is_binary(self) -> bool:
        """Whether each output is a yes or no of its own, and not one class among several."""
        if self.head.outputs == 1:
            return True
        says_so = self.head.is_multilabel or loss_name(self.loss) == BINARY
        return says_so and not self.is_one_of_several()

    def is_one_of_several(self) -> bool:
        """Whether the net or its loss says that a row has just one class of each target."""
        says_so = self.head.is_exclusive or self.head.link == "softmax"
        return self.head.outputs > 1 and (says_so or loss_name(self.loss) in _CATEGORICAL)

    def decisions(self) -> tuple[Array, Array]:
        """The labels, and which outputs say yes."""
        if loss_name(self.loss) in _SIGNED and self.head.link is None:
            return self.y > 0, self.out.values > 0
        labels = self.y > 0 if loss_name(self.loss) in _SIGNED else self.y
        return labels, losses.probabilities(self.out, self.head) > 0.5


def accuracy(batch: Scored) -> Array:
    return binary_accuracy(batch) if batch.is_binary() else categorical_accuracy(batch)


def binary_accuracy(batch: Scored) -> Array:
    labels, yes = batch.decisions()
    return batch.total((labels == yes).mean(-1))


def categorical_accuracy(batch: Scored) -> Array:
    def is_right(y: Array, values: Array) -> Array:
        return y.argmax(-1) == values.argmax(-1)

    if batch.head.outputs == 1:
        return binary_accuracy(batch)
    return batch.total(losses.mean_over_targets(is_right, batch.y, batch.out.values, batch.head))


def crossentropy(batch: Scored) -> Array:
    if batch.is_binary():
        return batch.total_loss(BINARY)
    return batch.total_loss(SPARSE if batch.loss == SPARSE else CATEGORICAL)


def class_tallies(batch: Scored) -> Array:
    """True positives, predicted positives and actual positives, as `(3, targets, classes)`.

    Only the positive of two classes is counted. Labels that do not exclude each other count as one.
    """

    def count(labels: Array, yes: Array) -> Array:
        return jnp.stack([batch.total(each) for each in (labels & yes, yes, labels)])

    def largest(values: Array, positive: int) -> Array:
        counted = jnp.array([positive]) if values.shape[-1] == 2 else jnp.arange(values.shape[-1])
        return values.argmax(-1, keepdims=True) == counted[None]

    positives = batch.head.positives or (1,)
    if not batch.is_one_of_several():
        labels, yes = batch.decisions()
        counted = (labels <= 0.5, ~yes) if positives == (0,) else (labels > 0.5, yes)
        return count(*counted).sum(-1)[:, None, None]
    targets = zip(*map(batch.head.by_target, (batch.y, batch.out.values)), positives, strict=True)
    each = [count(largest(y, i), largest(values, i)) for y, values, i in targets]
    most = max(own.shape[1] for own in each)
    return jnp.stack([jnp.pad(own, ((0, 0), (0, most - own.shape[1]))) for own in each], axis=1)


def r2(batch: Scored) -> Array:
    """A first target, the sums of offsets from it and of their squares, and the squared error."""
    # Measured from that row, as float32 squares of 1e6 ± 1 would lose the whole variance.
    origin = jnp.where(batch.mask.any(), batch.y[batch.mask.argmax()], 0)
    offsets, predicted = batch.y - origin[None], batch.out.values
    if batch.head.is_judged_by_probabilities:
        predicted = losses.probabilities(batch.out, batch.head)
    errors = predicted - batch.y
    return jnp.stack([origin, *map(batch.total, (offsets, offsets**2, errors**2))])


METRICS = replace(
    LOSSES,
    functions={
        "accuracy": accuracy,
        "binary_accuracy": binary_accuracy,
        "categorical_accuracy": categorical_accuracy,
        "precision": class_tallies,
        "recall": class_tallies,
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
    """A figure that is reported and not trained on."""

    key: str
    """Its name in a history."""
    spec: Loss
    as_typed: Loss
    """What gives this metric, and its key, when parsed again."""

    @property
    def is_accuracy(self) -> bool:
        return str(loss_name(self.spec)).endswith("accuracy")

    def tally(self, batch: Scored) -> Array:
        if not callable(self.spec) and losses.outputs_a_target(self.spec) == 1:
            batch = batch.of_central_outputs()
        if callable(self.spec) or name_of(self.spec) in LOSSES.functions:
            return batch.total_loss(self.spec)
        return METRICS.bind(self.spec)(batch)

    def figure(self, tallies: AnyArray, rows: AnyArray) -> AnyArray:
        """Combine NumPy or JAX tallies `(epochs, steps, ...)` of `rows` `(epochs, steps)`."""
        if self.spec == "r2":
            return _r2_figure(tallies, rows[..., None])
        sums = tallies.sum(1)
        if self.spec in ("precision", "recall"):
            right, said, actual = (sums[:, i] for i in range(3))
            shares = right / (said if self.spec == "precision" else actual).clip(1, None)
            # As in scikit-learn, the mean leaves out a class that no row has or is said to have.
            return (shares.sum(-1) / (said + actual > 0).sum(-1).clip(1, None)).mean(-1)
        return sums / rows.sum(1).clip(1, None)


def _r2_figure(tallies: AnyArray, rows: AnyArray) -> AnyArray:
    xp = tallies.__array_namespace__()
    origin, offsets, squares, errors = (tallies[:, :, i] for i in range(4))
    common_origin = xp.take_along_axis(origin, rows.argmax(1, keepdims=True), axis=1)
    batch_means = origin - common_origin + offsets / rows.clip(1, None)
    mean = (batch_means * rows).sum(1, keepdims=True) / rows.sum(1, keepdims=True).clip(1, None)
    within_batches = squares - offsets**2 / rows.clip(1, None)
    between_batches = rows * (batch_means - mean) ** 2
    spread, error = (within_batches + between_batches).sum(1), errors.sum(1)
    # As in scikit-learn, a constant target scores 1 if it is met exactly and 0 if not.
    varies = spread > 0
    return xp.where(varies, 1 - error / xp.where(varies, spread, 1), error == 0).mean(-1)


def parse_metrics(given: Loss | Sequence[Loss]) -> tuple[Metric, ...]:
    """Metrics that would share a key are numbered: `mae_0`, `mae_1`."""
    if isinstance(given, str | Mapping) or callable(given):
        given = [given]
    if not isinstance(given, list | tuple):
        raise InputError(f"metrics is {quote(given)}, but must be a list of names or functions.")
    metrics = [_parse_metric(entry, f"metrics[{i}]") for i, entry in enumerate(given)]
    times = Counter(metric.key for metric in metrics)
    seen: Counter[str] = Counter()
    for i, metric in enumerate(metrics):
        if times[metric.key] > 1:
            metrics[i] = replace(metric, key=f"{metric.key}_{seen[metric.key]}")
            seen[metric.key] += 1
    return tuple(metrics)


def check_key(key: object, place: str) -> str:
    if not isinstance(key, str) or key in RESERVED or key.startswith("val_"):
        raise InputError(
            f"{place} is called {quote(key)}, but needs a name that is not "
            f"{', '.join(RESERVED)} and does not start with val_."
        )
    return key


def _parse_metric(entry: Loss, place: str) -> Metric:
    if callable(entry):
        return Metric(check_key(name_of_function(entry), place), hashable(entry), hashable(entry))
    spec, key = METRICS.parse(entry, place), name_of(entry)
    as_typed = key if isinstance(spec, str) else WithArguments({**spec, "name": key})
    return Metric(key, spec, as_typed)
