"""The update step. Every way of training in this library compiles this one function."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray, UInt32

from mlpfit.backend.packing import pack
from mlpfit.backend.settings import MATMUL_PRECISIONS
from mlpfit.base.checks import Check, choice, function, non_negative, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.exporting import exported_from
from mlpfit.base.functions import blaming, hashable
from mlpfit.base.types import PyTree
from mlpfit.base.vocabulary import spec_to_json
from mlpfit.core import layer_options
from mlpfit.core.losses import Loss, parse_loss
from mlpfit.core.metrics import parse_metrics
from mlpfit.core.model import with_precision
from mlpfit.core.objectives import (
    Batch,
    Custom,
    Objective,
    ObjectiveFunction,
    RowCount,
    StepStats,
    Supervised,
)
from mlpfit.core.optimizers import (
    MAX_FLAT_WEIGHTS,
    Number,
    Optimizer,
    Rate,
    Scheduled,
    build,
    check_follows_rate,
    parse_optimizer,
)
from mlpfit.core.route import Route, opened
from mlpfit.core.units import RAW, InUnits, TreeUnits


@exported_from("mlpfit.core")
class State(NamedTuple):
    """All that one update hands to the next."""

    model: PyTree
    """A `Model`, or the tree of models and arrays that was given."""
    opt_state: PyTree
    step: Int32[Array, ""]
    """The number of updates made."""
    key: UInt32[Array, " 2"]
    """Key data, into which `step` is folded for dropout and for an objective's `key`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UpdateRule:
    """An optimizer and what it minimises: a trainer's or a `Learner`'s options, checked.

    It is a pytree whose leaves are the rate and the clipping norm, so neither is compiled in.
    """

    lr: Number | Scheduled | None
    """None if the optimizer has a rate of its own."""
    clip_norm: Number | None
    optimizer: Optimizer = field(metadata={"static": True})
    objective: Objective = field(metadata={"static": True})
    precision: str = field(metadata={"static": True})
    route: Route | None = field(default=None, metadata={"static": True})
    """Only a trainer's programs have one. A caller's own code may transform the step at will."""

    @classmethod
    def of(
        cls,
        *,
        optimizer: Optimizer,
        lr: Rate | None,
        loss: Loss,
        metrics: Sequence[Loss],
        objective: ObjectiveFunction | None,
        clip_norm: Number | None,
        precision: str,
        class_counts: tuple[int, ...] = (),
    ) -> "UpdateRule":
        """Check a caller's options. `class_counts` are those of the net's encoding."""
        optimizer, lr = parse_optimizer(optimizer, lr)
        loss, parsed_metrics = parse_loss(loss), parse_metrics(metrics)
        minimised: Objective = Supervised(loss, parsed_metrics, class_counts)
        if objective is not None:
            if loss != "mean_squared_error" or parsed_metrics:
                raise InputError("objective replaces loss and metrics: have it return its metrics.")
            minimised = Custom(hashable(function(objective, "objective")))
        if clip_norm is not None:
            clip_norm = _unless_traced(positive, clip_norm, "clip_norm")
        precision = choice(precision, "precision", MATMUL_PRECISIONS)
        rule = cls(None, clip_norm, optimizer, minimised, precision)
        return rule if lr is None else rule.with_lr(lr)

    def with_lr(self, lr: Rate) -> "UpdateRule":
        parse_optimizer(self.optimizer, lr)  # It refuses a rate that the optimizer cannot take.
        if isinstance(lr, Scheduled):
            return replace(self, lr=lr)
        if callable(lr):
            return replace(self, lr=Scheduled(hashable(lr)))
        return replace(self, lr=_unless_traced(non_negative, lr, "lr"))

    @property
    def lr_as_given(self) -> Any:
        """The rate or the schedule, or None."""
        if isinstance(self.lr, Scheduled) and not self.lr.numbers:
            return self.lr.function
        return self.lr

    def options(self) -> dict[str, Any]:
        """The options of `Trainer` that give this rule."""
        return {
            "optimizer": spec_to_json(self.optimizer),
            "lr": self.lr_as_given,
            "clip_norm": self.clip_norm,
            "precision": self.precision,
            **self.objective.options(),
        }


def start(
    rule: UpdateRule, models: PyTree, key_data: UInt32[Array, " 2"], units: TreeUnits = RAW
) -> State:
    """The state before the first update."""
    models = jax.tree.map(_as_parameter, models)
    if not jax.tree.leaves(models):
        raise InputError(f"There is nothing to train in {quote(models)}.")
    step = jnp.zeros((), jnp.int32)
    params = units.standardize(models, layer_options.params_of(models))
    if isinstance(rule.lr, Scheduled):
        check_rate_can_change(rule, models)
    with _optimizing(rule):
        opt_state = _transformation(rule, step, params).init(params)
    return State(models, InUnits(units, opt_state).as_opt_state(), step, key_data)


def update(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> tuple[State, StepStats]:
    """One step on the first `rows` rows of `batch`."""
    models, (units, opt_state) = state.model, InUnits.of(state.opt_state)
    computing, context = with_precision((models, context), rule.precision)
    raw = layer_options.params_of(models)
    params = units.standardize(models, raw)

    def loss_of(trial: PyTree, route: Route | None) -> tuple[Float[Array, ""], StepStats]:
        trial = layer_options.stop_frozen(models, trial)
        moved = layer_options.with_params(computing, units.moved(models, raw, params, trial))
        with opened(route):
            loss, stats = rule.objective(moved, batch, context, _key(state), rows, units.deviation)
        penalties = layer_options.penalties(layer_options.with_params(models, trial))
        tallies = {**stats.tallies, "loss": sum(penalties, start=stats.tallies["loss"])}
        return sum(penalties, start=loss), stats._replace(tallies=tallies)

    def value_fn(trial: PyTree) -> Float[Array, ""]:
        """For line searches, which may take derivatives that the kernel does not have."""
        return loss_of(trial, None)[0]

    with _multiplying(rule), blaming("Taking the gradient of the loss or objective"):
        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, rule.route)
    if rule.clip_norm is not None:
        grads, _ = optax.clip_by_global_norm(rule.clip_norm).update(grads, optax.EmptyState())
    apply_updates = _apply_flat if is_flat(rule, params) else optax.apply_updates
    with _optimizing(rule):
        updates, opt_state = _transformation(rule, state.step, params).update(
            grads, opt_state, params, value=loss, grad=grads, value_fn=value_fn
        )
        raw = apply_updates(
            raw, units.stretch(models, layer_options.scale_updates(models, updates))
        )
    raw = units.recentre(models, layer_options.constrain(models, raw))
    opt_state = InUnits(units, opt_state).as_opt_state()
    step = optax.safe_increment(state.step)
    return State(layer_options.with_params(models, raw), opt_state, step, state.key), stats


def assess(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> StepStats:
    """The figures of the model as it predicts: in float32, with no dropout and no penalties."""
    models, context = layer_options.without_dropout((state.model, context))
    with jax.default_matmul_precision("highest"), opened(rule.route):
        _, stats = rule.objective(models, batch, context, _key(state), rows)
    return stats


def check_rate_can_change(rule: UpdateRule, models: PyTree) -> None:
    with _optimizing(rule):
        check_follows_rate(rule.optimizer, layer_options.params_of(models))


def is_flat(rule: UpdateRule, weights: PyTree) -> bool:
    """Whether the kernel, the optimizer and the loop all treat these weights as one vector.

    Each cuts it into layers for the next to join again, and XLA drops both.
    """
    return rule.route is not None and optax.tree.size(weights) <= MAX_FLAT_WEIGHTS


def is_finite(state: State, losses: Float[Array, "*steps"]) -> Bool[Array, ""]:
    # An overflown moment would freeze its weight in silence, so the optimizer's arrays count too.
    # Its scalars do not: some start at infinity, such as a best loss so far.
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if jnp.ndim(leaf)]
    # They are joined as they will be for the next call, so XLA shares that work.
    arrays = [losses.ravel(), *pack(state.model).arrays, *pack(moments).arrays]
    floats = (array.ravel() for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact))
    return jnp.isfinite(sum(map(_tiny_sum, floats)))


def _multiplying(rule: UpdateRule) -> AbstractContextManager[None]:
    return jax.default_matmul_precision(MATMUL_PRECISIONS[rule.precision])


@contextmanager
def _optimizing(rule: UpdateRule) -> Iterator[None]:
    """A block that runs the optimizer's own code."""
    with _multiplying(rule), jax.numpy_rank_promotion("allow"), blaming("optimizer"):
        yield


def _apply_flat(params: PyTree, updates: PyTree) -> PyTree:
    updates = jax.tree.map(lambda w, update: jnp.broadcast_to(update, w.shape), params, updates)
    vector, cut = ravel_pytree(params)
    return cut(optax.apply_updates(vector, ravel_pytree(updates)[0]))


def _tiny_sum(vector: Array) -> Array:
    """Finite just if all elements are. It takes one kernel, and `isfinite(...).all()` four."""
    return jnp.dot(vector, jnp.full(len(vector), 2.0**-64, jnp.float32), precision="highest")


def _transformation(
    rule: UpdateRule, step: Int32[Array, ""], params: PyTree
) -> optax.GradientTransformationExtraArgs:
    lr = None
    if rule.lr is not None:
        with blaming("The schedule that was given as lr"):
            given = rule.lr(step) if isinstance(rule.lr, Scheduled) else rule.lr
            lr = jnp.asarray(given, jnp.float32)
        if lr.shape != ():
            raise InputError(f"lr has shape {lr.shape}, but must be a single number.")
    return build(rule.optimizer, lr, weights=optax.tree.size(params))


def _key(state: State) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)


def _unless_traced(check: Check, value: Number, name: str) -> Number:
    return value if isinstance(value, jax.core.Tracer) else check(value, name)


def _as_parameter(leaf: object) -> Array:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise InputError(
            f"Found {quote(leaf)}, but the core trains models and arrays. Use net.to_flax()."
        )
    return jnp.array(leaf, jnp.float32)
