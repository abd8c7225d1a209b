"""What is minimised: a loss between a model's outputs and targets, or the caller's own function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Shape
from mlpfit.core import losses
from mlpfit.core.losses import CATEGORICAL, SPARSE, Loss
from mlpfit.core.metrics import Metric, Scored, check_key
from mlpfit.core.model import Model, outputs
from mlpfit.core.outputs import Outputs

Array = jax.Array
Batch = Mapping[str, Any]
Tallies = dict[str, Any]
"""A batch's mean loss under "loss", and what each metric keeps of it under the metric's key."""
FIELDS = ("x", "y", "action", "sample_weight")


class Report(NamedTuple):
    tallies: Tallies
    residuals: Any


@dataclass(frozen=True)
class Supervised:
    loss: Loss
    metrics: tuple[Metric, ...]

    def __post_init__(self) -> None:
        if self.loss != SPARSE and any(metric.spec == SPARSE for metric in self.metrics):
            raise InputError(
                f"The metric {SPARSE} needs class indices, which only that loss takes."
            )

    def row_shapes(
        self, model: Any, given: Mapping[str, Shape], prefix: str = ""
    ) -> dict[str, Shape]:
        """The shape that a row of each field is used in, once the given ones are found to fit."""
        if not isinstance(model, Model):
            raise InputError("A loss trains one net. For a tree of them, pass objective=.")
        for name in given:
            if name not in FIELDS:
                choice(name, "A field of the batch", FIELDS)
                raise InputError(f"The field {name!r} must be spelt as one of {FIELDS}.")
        for name in ("x", "y"):
            if name not in given:
                raise InputError(f"{prefix}{name} is missing: a loss needs x and y.")
        inputs, *_, width = model.sizes
        why = f"the net has {width} outputs"
        if self.loss in (CATEGORICAL, SPARSE) and ("action" in given or width == 1):
            raise InputError(
                f"{self.loss} compares two or more outputs, but "
                f"{'action picks' if width > 1 else 'the net has'} one. Use binary_crossentropy."
            )
        if "action" in given:
            width, why = 1, "with action it is one value a row"
        elif self.loss == SPARSE:
            width, why = 1, "the sparse loss takes one class index a row"
        wanted = {"x": (inputs,), "y": (width,), "action": (), "sample_weight": ()}
        for name, shape in given.items():
            is_single = name != "x" and wanted[name] in ((), (1,)) and shape in ((), (1,))
            if shape != wanted[name] and not is_single:
                reason = {"x": f"the net has {inputs} inputs", "y": why}.get(
                    name, "it is one a row"
                )
                raise InputError(
                    f"{prefix}{name} has shape {_with_rows(shape)}, but must be "
                    f"{_with_rows(wanted[name])}: {reason}."
                )
        return {name: wanted[name] for name in given}

    def __call__(self, model: Model, batch: Batch, context: Any, key: Array, rows: Any) -> Report:
        """Only the first `rows` rows count. The others are padding."""
        length, given = batch_length(batch), batch
        shapes = self.row_shapes(model, {name: v.shape[1:] for name, v in batch.items()})
        batch = {name: v.reshape(length, *shapes[name]) for name, v in batch.items()}
        out, y = outputs(model, batch["x"], key), batch["y"].astype(jnp.float32)
        if "action" in batch:
            chosen = _one_hot(batch["action"], out.values.shape[-1])
            values, logits = ((chosen * v).sum(-1, keepdims=True) for v in out[:2])
            out = Outputs(values, logits, out.activation)
        if self.loss == SPARSE:
            y = _one_hot(y[:, 0], out.values.shape[-1])
            residuals = (y * losses.probabilities(self.loss, out)).sum(-1) - 1
        else:
            residuals = out.values - y

        scored = Scored(y, out, self.loss, mask=jnp.arange(length) < rows)
        each = losses.row_losses(self.loss, y, out)
        if "sample_weight" in batch:
            each = each * batch["sample_weight"].astype(jnp.float32)
        tallies = {metric.key: metric.tally(scored) for metric in self.metrics}
        tallies["loss"] = scored.total(each) / jnp.asarray(rows, jnp.float32)
        return Report(tallies, residuals.reshape(given["y"].shape))

    def figures(self, tallies: Tallies, rows: Any) -> dict[str, Any]:
        """One value an epoch, from tallies `(epochs, steps, ...)` and rows `(epochs, steps)`."""
        metrics = {metric.key: metric.figure(tallies[metric.key], rows) for metric in self.metrics}
        return {"loss": _mean_over_rows(tallies["loss"], rows), **metrics}


@dataclass(frozen=True)
class Custom:
    """It may take means across its batch, so it is never given padding."""

    function: Callable[..., Any]

    def __call__(self, models: Any, batch: Batch, context: Any, key: Array, rows: Any) -> Report:
        result = self._call(models, dict(batch), context, key)
        has_metrics = isinstance(result, tuple) and len(result) == 2
        loss, metrics = result if has_metrics else (result, {})
        if not isinstance(metrics, Mapping):
            raise InputError(f"The objective's metrics are {quote(metrics)}, but must be a dict.")
        tallies = {
            check_key(name, "A metric of the objective"): _scalar(value, f"metric {name!r}")
            for name, value in metrics.items()
        }
        return Report(tallies | {"loss": _scalar(loss, "loss")}, None)

    def figures(self, tallies: Tallies, rows: Any) -> dict[str, Any]:
        return {name: _mean_over_rows(tallies[name], rows) for name in {"loss": 0, **tallies}}

    def _call(self, models: Any, batch: Batch, context: Any, key: Array) -> Any:
        try:
            with jax.numpy_rank_promotion("raise"):
                return self.function(models, batch, context, key)
        except KeyError as error:
            names = list(context) if isinstance(context, Mapping) else []
            raise InputError(
                f"The objective asked for {error}, which is not there. The batch has "
                f"{list(batch)} and the context has {names}."
            ) from error
        except ValueError as error:
            if "rank_promotion" not in str(error):
                raise
            raise InputError(
                "The objective combines arrays of different ranks, which is how (n,) and (n, 1) "
                "silently become (n, n). Add or drop the axis, or allow it inside "
                f"`with jax.numpy_rank_promotion('allow')`. JAX says: {error}"
            ) from error


def batch_length(batch: Batch, prefix: str = "") -> int:
    """The number of rows, which all fields must share."""
    if not batch:
        raise InputError("The batch has no fields.")
    first = next(iter(batch))
    for name, field in batch.items():
        if not field.shape:
            raise InputError(f"{prefix}{name} is a single value, but must have one entry a row.")
        if field.shape[0] != batch[first].shape[0]:
            raise InputError(
                f"{prefix}{name} has {field.shape[0]} rows, but {prefix}{first} has "
                f"{batch[first].shape[0]}."
            )
    if not batch[first].shape[0]:
        raise InputError(f"{prefix}{first} has no rows, but at least one is needed.")
    return batch[first].shape[0]


def _one_hot(index: Array, width: int) -> Array:
    """A row is NaN where the index is out of range, which traced code cannot raise for."""
    hot = index[:, None] == jnp.arange(width)[None, :]
    return jnp.where(hot.any(-1, keepdims=True), hot.astype(jnp.float32), jnp.nan)


def _scalar(value: Any, name: str) -> Array:
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        found = f"has shape {value.shape}" if hasattr(value, "shape") else f"is {quote(value)}"
        raise InputError(f"The objective's {name} {found}, but must be a scalar.")
    return jnp.asarray(value, jnp.float32)


def _mean_over_rows(means: Any, rows: Any) -> Any:
    return (means * rows).sum(1) / rows.sum(1)


def _with_rows(shape: Shape) -> str:
    return f"({', '.join(map(str, ('rows', *shape)))}{'' if shape else ','})"
