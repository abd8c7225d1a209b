"""What is minimised: a loss between a model's outputs and targets, or the caller's own function.

Both are called in the same way, and report the same kind of tallies.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from mlpfit.base.checks import choice, spec_to_json
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, PyTree, Shape
from mlpfit.core import leaves, losses
from mlpfit.core.functions import blaming
from mlpfit.core.leaves import NewValues
from mlpfit.core.losses import CATEGORICAL, SPARSE, Loss
from mlpfit.core.metrics import Metric, Scored, check_key
from mlpfit.core.model import Model, outputs
from mlpfit.core.nesting import nest_fields
from mlpfit.core.padding import Architecture
from mlpfit.net import graph
from mlpfit.net.head import Head, Outputs
from mlpfit.net.names import numbered_targets

Batch = Mapping[str, AnyArray]
"""Fields by name, each with a first axis of rows."""
Tallies = dict[str, AnyArray]
"""A batch's mean loss under "loss", and what each metric keeps of it under the metric's key.

If rows have weights, "rows" is the number that the metrics have counted.
"""
RowCount = int | Shaped[Array, ""]
"""How many of a batch's rows are real. Those after them are padding."""
ObjectiveFunction = Callable[[Any, Any, Any, Any], Any]
"""A function `(models, batch, context, key)` that gives a loss, and perhaps metrics and then
new values by part."""
Part = str | None
"""A top key of the tree that is trained. None stands for the whole tree."""
FIELDS = ("x", "y", "action", "sample_weight", "offset")
OF_UPDATE = ("grad_norm", "lr")
"""Figures of the update itself, which can be named as metrics beside any objective."""
SCALED_LOSS = "scaled_loss"
"""A figure of scoring, for several targets that are trained in units: the loss in those units."""
_SQUARABLE = 1e15
"""An input of this size can be squared in float32."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RawTargets:
    """The way back from standardized targets: `y * deviation + mean`, each of them `(out,)`."""

    mean: AnyArray
    deviation: AnyArray
    has_softplus: bool = field(metadata={"static": True})
    """Whether the outputs then go into a softplus, as those for counts do."""


class StepStats(NamedTuple):
    """What one step measured, before its update."""

    tallies: Tallies
    residuals: AnyArray | None
    by_row: dict[str, AnyArray] | None = None
    """An objective's metrics that have one value a row. The tallies have their means."""


Assessment = tuple[Float[Array, ""], tuple[StepStats, NewValues]]
"""What to minimise, what to report, and what to put in the tree's untrained leaves."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Supervised:
    """A loss between one model's outputs and their targets, with metrics of the same."""

    parts: ClassVar[tuple[Part, ...]] = (None,)
    allows_padding: ClassVar[bool] = True
    """Whether a short batch may be filled up, to share the compiled code of a full one."""

    loss: Loss = field(metadata={"static": True})
    metrics: tuple[Metric, ...] = field(metadata={"static": True})
    class_counts: tuple[int, ...] = field(default=(), metadata={"static": True})
    """The classes of each target. A `Model` does not know them, but they are part of its `Head`."""
    positives: tuple[int, ...] = field(default=(), metadata={"static": True})
    """Likewise, the place of each target's positive class."""
    raw_targets: RawTargets | None = None
    """If `y` is standardized. Metrics, and losses that are no distances, then see raw units."""

    def __post_init__(self) -> None:
        has_labels = self.loss == SPARSE or self.class_counts
        if not has_labels and any(metric.spec == SPARSE for metric in self.metrics):
            raise InputError(
                f"The metric {SPARSE} needs class indices, which only that loss takes."
            )
        layout = losses.loss_name(self.loss), losses.outputs_a_target(self.loss)
        for metric in self.metrics:
            each = losses.outputs_a_target(metric.spec)
            if each > 1 and (losses.loss_name(metric.spec), each) != layout:
                raise InputError(
                    f"The metric {metric.key} reads {each} outputs for each target, so the loss "
                    "must be of the same kind, with as many."
                )

    def __call__(
        self,
        part: Part,
        models: PyTree,
        batch: Batch,
        context: PyTree,
        key: PRNGKeyArray,
        rows: RowCount,
        still: Collection[str],
        deviation: Array | None = None,
    ) -> Assessment:
        """`models` is one `Model`, or else the padded weights of the `Architecture` in `context`.

        `deviation` is `(1, out)`, if the net's weights have absorbed that of its targets.
        """
        is_padded = isinstance(context, Architecture)
        net = context if is_padded else models
        forward = partial(context.outputs if is_padded else outputs, models, key=key)
        given, length = batch, batch_length(batch)
        shapes = self.row_shapes(net, {name: v.shape[1:] for name, v in batch.items()})
        batch = {name: values.reshape(length, *shapes[name]) for name, values in batch.items()}
        weights, mask = batch.get("sample_weight"), jnp.arange(length) < rows
        if weights is None:
            out = forward(batch["x"])
        else:
            mask &= weights != 0
            out = _shielded_outputs(forward, batch["x"], mask)
        if "offset" in batch:
            out = Outputs(out.values + batch["offset"].astype(jnp.float32))
        scored, residuals = self._scored(net, batch, out, mask)
        in_raw_units = scored
        if raw := self.raw_targets:
            y, values = (
                v * raw.deviation[None] + raw.mean[None] for v in (scored.y, scored.out.values)
            )
            values = jax.nn.softplus(values) if raw.has_softplus else values
            in_raw_units = scored._replace(y=y, out=Outputs(values))
        trained = scored if losses.loss_name(self.loss) in losses.DISTANCES else in_raw_units

        def mean(each: Float[Array, " batch"]) -> Float[Array, ""]:
            weighted = each if weights is None else each * weights.astype(jnp.float32)
            return scored.total(weighted) / jnp.asarray(rows, jnp.float32)

        tallies = {metric.key: metric.tally(in_raw_units) for metric in self.metrics}
        if self.metrics and weights is not None:
            tallies["rows"] = mask.sum(dtype=jnp.float32)
        tallies["loss"] = mean(losses.row_losses(self.loss, trained.y, trained.out, trained.head))
        if deviation is not None and "action" in batch:
            deviation = losses.by_target(self.loss, deviation)[0, batch["action"].astype(jnp.int32)]
        stand_ins = losses.stand_ins(self.loss, scored.y, scored.out, scored.head, deviation)
        minimised = tallies["loss"] if stand_ins is None else mean(stand_ins)
        return minimised, (StepStats(tallies, residuals.reshape(given["y"].shape)), {})

    def figures(self, tallies: Tallies, rows: AnyArray) -> dict[str, AnyArray]:
        """One value an epoch, from tallies `(epochs, steps, ...)` and rows `(epochs, steps)`."""
        counted = tallies.get("rows", rows)
        metrics = {
            metric.key: metric.figure(tallies[metric.key], counted) for metric in self.metrics
        }
        means = {
            key: _mean_over_rows(tallies[key], rows)
            for key in (*OF_UPDATE, SCALED_LOSS)
            if key in tallies and key not in metrics
        }
        return {"loss": _mean_over_rows(tallies["loss"], rows), **metrics, **means}

    def row_shapes(
        self, models: PyTree, given: Mapping[str, Shape], prefix: str = ""
    ) -> dict[str, Shape]:
        """The shape that a row of each field is used in, once the given ones are found to fit."""
        if not isinstance(models, Model | Architecture):
            raise InputError("A loss trains one net. For a tree of them, pass objective=.")
        for name in given:
            if name not in FIELDS:
                choice(name, "A field of the batch", FIELDS)  # It suggests the nearest name.
                raise InputError(f"The field {name!r} must be spelt as one of {FIELDS}.")
        for name in ("x", "y"):
            if name not in given:
                raise InputError(f"{prefix}{name} is missing: a loss needs x and y.")
        if "offset" in given and graph.last_activation(models.layers) != "linear":
            raise InputError(f"{prefix}offset is added to the outputs, so they must be linear.")
        inputs, *_, width = models.sizes
        wanted = {
            "x": ((inputs,), f"the net has {inputs} inputs"),
            "y": self._target_shape(width, has_action="action" in given),
            "action": ((), "it is one a row"),
            "sample_weight": ((), "it is one a row"),
            "offset": ((width,), f"the net has {width} outputs"),
        }
        for name, found in given.items():
            shape, reason = wanted[name]
            are_single_values = name != "x" and {found, shape} <= {(), (1,)}
            if found != shape and not are_single_values:
                raise InputError(
                    f"{prefix}{name} has shape {_with_rows(found)}, but must be "
                    f"{_with_rows(shape)}: {reason}."
                )
        return {name: wanted[name][0] for name in given}

    def options(self) -> dict[str, object]:
        metrics = [spec_to_json(metric.as_typed) for metric in self.metrics]
        return {"loss": spec_to_json(self.loss), "metrics": metrics}

    def _scored(
        self, model: Model | Architecture, batch: Batch, out: Outputs, mask: Array
    ) -> tuple[Scored, Array]:
        """The outputs that are trained beside targets of the same shape, and the residuals."""
        y = batch["y"].astype(jnp.float32)
        head = Head.of(model.layers, numbered_targets(self.class_counts, self.positives))
        if "action" in batch:
            chosen = _one_hot(batch["action"], head.outputs // losses.outputs_a_target(self.loss))
            out = jax.tree.map(
                lambda values: (chosen[..., None] * losses.by_target(self.loss, values)).sum(1), out
            )
            head = head.of_one_output()
        head = head.read_with(losses.link_of(self.loss))
        if self.loss == SPARSE:
            y = _one_hot(y[:, 0], head.outputs)
            residuals = (y * losses.probabilities(out, head)).sum(-1) - 1
        else:
            residuals = losses.central(self.loss, out.values) - y
        return Scored(y, out, head, self.loss, mask), residuals

    def _target_shape(self, width: int, *, has_action: bool) -> tuple[Shape, str]:
        """The shape of a row of `y`, and the reason for it."""
        if self.loss in (CATEGORICAL, SPARSE) and (has_action or width == 1):
            cause = "the net has one" if width == 1 else "action picks one"
            raise InputError(
                f"{self.loss} compares two or more outputs, but {cause}. Use binary_crossentropy."
            )
        each, name = losses.outputs_a_target(self.loss), losses.loss_name(self.loss)
        if each > 1 and self.class_counts:
            raise InputError(f"The loss {name} is for numbers, but this net predicts classes.")
        if width % each:
            raise InputError(
                f"The loss {name} needs {each} outputs for each target, but the net has {width}."
            )
        if has_action:
            return (1,), "with action it is one value a row"
        if each > 1:
            return (width // each,), f"the net has {width} outputs, {each} for each target"
        if self.loss != SPARSE:
            return (width,), f"the net has {width} outputs"
        if len(self.class_counts) > 1:
            raise InputError(
                f"{SPARSE} takes one class a row, but the net has {len(self.class_counts)} "
                f"targets. Use {CATEGORICAL}."
            )
        return (1,), "the sparse loss takes one class index a row"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Custom:
    """A caller's own objective: one function for the whole tree, or one for each of some parts.

    It takes any fields. It may take means across its batch, so it is never given padding.
    """

    allows_padding: ClassVar[bool] = False
    metrics: ClassVar[tuple[Metric, ...]] = ()
    """None is known before the first step."""

    parts: tuple[Part, ...]
    """In the order that they are updated."""
    functions: tuple[ObjectiveFunction, ...]

    def __call__(
        self,
        part: Part,
        models: PyTree,
        batch: Batch,
        context: PyTree,
        key: PRNGKeyArray,
        rows: RowCount,
        still: Collection[str],
        deviation: Array | None = None,
    ) -> Assessment:
        """`still` are the parts for which it may return new values."""
        function = self.functions[self.parts.index(part)]
        culprit = "The objective" if part is None else f"The objective of {quote(part)}"
        # NNX variables that are made anew belong to this trace, so it can be seen what changes.
        given, (models, context) = models, jax.tree.map(lambda leaf: leaf, (models, context))
        assigned = leaves.watch(models)
        with blaming(culprit), leaves.unchanged(culprit, context):
            fields = nest_fields(batch)
            try:
                with jax.numpy_rank_promotion("raise"):
                    result = function(models, fields, context, key)
            except KeyError as error:
                raise InputError(
                    f"{culprit} asked for {error}, which is not there. The models are "
                    f"{_keys(models)}, the batch has {_keys(fields)} and the context has "
                    f"{_keys(context)}."
                ) from error
            except ValueError as error:
                if not losses.is_rank_promotion(error):
                    raise
                raise losses.rank_promotion_refusal(culprit, error) from error
        results = result if isinstance(result, tuple) and len(result) in (2, 3) else (result, {})
        loss, metrics, returned = results if len(results) == 3 else (*results, {})
        owner = "The objective's" if part is None else f"For {quote(part)}, the objective's"
        if not isinstance(metrics, Mapping):
            raise InputError(f"{owner} metrics are {quote(metrics)}, but must be a dict.")
        length = batch_length(batch)
        figures = {
            check_key(name, "A metric of the objective"): _figure(
                value, f"{owner} metric {name!r}", length
            )
            for name, value in metrics.items()
        }
        by_row = {name: values for name, values in figures.items() if values.ndim}
        tallies = figures | {name: values.mean() for name, values in by_row.items()}
        tallies["loss"] = _figure(loss, f"{owner} loss")
        new = leaves.new_values(culprit, given, assigned(), returned, still)
        if not new:
            trained = models if part is None else {part: models[part]}
            leaves.check_has_no_state_to_move(culprit, trained)
        return tallies["loss"], (StepStats(tallies, None, by_row), new)

    def figures(self, tallies: Tallies, rows: AnyArray) -> dict[str, AnyArray]:
        loss_first = ["loss", *(name for name in tallies if name != "loss")]
        return {name: _mean_over_rows(tallies[name], rows) for name in loss_first}

    def row_shapes(
        self, models: PyTree, given: Mapping[str, Shape], prefix: str = ""
    ) -> dict[str, Shape]:
        return dict(given)

    def options(self) -> dict[str, object]:
        by_part = dict(zip(self.parts, self.functions, strict=True))
        return {"objective": by_part.get(None, by_part)}


Objective = Supervised | Custom


def figure_of(part: Part, figure: str) -> str:
    """What a part's figure is reported as, such as "critics/loss"."""
    return figure if part is None else f"{part}/{figure}"


def joint(each: Mapping[Part, StepStats]) -> StepStats:
    """Every part's loss under its own name, their sum, and the metrics of all."""
    if None in each:
        return each[None]
    tallies = {figure_of(part, "loss"): stats.tallies["loss"] for part, stats in each.items()}
    losses = list(tallies.values())
    by_row: dict[str, AnyArray] = {}
    owners = dict.fromkeys(tallies, "the loss of a part")
    for part, stats in each.items():
        for name, tally in stats.tallies.items():
            if name == "loss":
                continue
            if name in owners:
                raise InputError(
                    f"The objective of {quote(part)} has a metric {quote(name)}, but that is the "
                    f"name of {owners[name]}. Rename one."
                )
            tallies[name], owners[name] = tally, f"a metric of {quote(part)}"
        by_row |= stats.by_row or {}
    return StepStats(tallies | {"loss": sum(losses[1:], losses[0])}, None, by_row)


def batch_length(batch: Batch, prefix: str = "") -> int:
    """The number of rows, which all fields must share."""
    if not batch:
        raise InputError("The batch has no fields.")
    first = next(iter(batch))
    for name, values in batch.items():
        if not values.shape:
            raise InputError(f"{prefix}{name} is a single value, but must have one entry a row.")
        if values.shape[0] != batch[first].shape[0]:
            raise InputError(
                f"{prefix}{name} has {values.shape[0]} rows, but {prefix}{first} has "
                f"{batch[first].shape[0]}."
            )
    if not batch[first].shape[0]:
        raise InputError(f"{prefix}{first} has no rows, but at least one is needed.")
    return batch[first].shape[0]


def _shielded_outputs(forward: Callable[[Array], Outputs], x: Array, mask: Array) -> Outputs:
    """Outputs whose masked rows add nothing to a gradient, not even 0 times infinity."""
    counts, x = mask[:, None], x.astype(jnp.float32)
    out = forward(jnp.where(counts, x, x.clip(-_SQUARABLE, _SQUARABLE)))
    return jax.tree.map(
        lambda values: jnp.where(counts, values, jax.lax.stop_gradient(values)), out
    )


def _keys(tree: PyTree) -> list[object]:
    """The keys of a dict and of the dicts in it."""
    if not isinstance(tree, Mapping):
        return []
    inner = {key: _keys(part) for key, part in tree.items()}
    return [{key: keys} if keys else key for key, keys in inner.items()]


def _one_hot(index: Shaped[Array, " batch"], width: int) -> Float[Array, "batch out"]:
    """A row is NaN where the index is out of range, which traced code cannot raise for."""
    hot = index[:, None] == jnp.arange(width)[None, :]
    return jnp.where(hot.any(-1, keepdims=True), hot.astype(jnp.float32), jnp.nan)


def _figure(value: object, name: str, rows: int | None = None) -> Array:
    """A real scalar, or if `rows` is given perhaps one value a row."""
    shape = getattr(value, "shape", None)
    shapes = [()] if rows is None else [(), (rows,), (rows, 1)]
    if not isinstance(value, int | float) and shape not in shapes:
        found = f"is {quote(value)}" if shape is None else f"has shape {shape}"
        or_by_row = "" if rows is None else f", or have one value a row: ({rows},)"
        raise InputError(f"{name} {found}, but must be a scalar{or_by_row}.")
    if jnp.iscomplexobj(value):
        raise InputError(f"{name} is complex, but must be a real number.")
    return jnp.asarray(value, jnp.float32)


def _mean_over_rows(means: AnyArray, rows: AnyArray) -> AnyArray:
    return (means * rows).sum(1) / rows.sum(1)


def _with_rows(shape: Shape) -> str:
    """The shape of a whole field, as a message gives it: `(rows,)` or `(rows, 3)`."""
    return f"(rows, {', '.join(map(str, shape))})" if shape else "(rows,)"
