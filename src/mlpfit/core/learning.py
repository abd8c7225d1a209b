"""The update step. Every way of training in this library compiles this one function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from mlpfit.base.checks import Check, choice, function, non_negative, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.hashing import hashable
from mlpfit.core import layer_options
from mlpfit.core.losses import LOSSES, Loss
from mlpfit.core.metrics import parse_metrics
from mlpfit.core.model import map_models
from mlpfit.core.objectives import Batch, Custom, Report, Supervised, batch_length
from mlpfit.core.optimizers import MAX_FLAT_WEIGHTS, Optimizer, build, parse_optimizer
from mlpfit.core.packing import pack
from mlpfit.core.precision import MATMUL_PRECISIONS
from mlpfit.core.route import Route, opened

Array = jax.Array
Schedule = Callable[[Array], Any]


class State(NamedTuple):
    """All that one update hands to the next."""

    model: Any
    """A `Model`, or the tree of models and arrays that was given."""
    opt_state: Any
    step: Array
    """The number of updates made."""
    key: Array
    """Key data, into which `step` is folded for dropout and for an objective's `key`."""


class Info(NamedTuple):
    """What an update reports. Loss, residuals and metrics are from before the update."""

    loss: Any
    residuals: Any
    """Prediction minus target, unweighted and shaped like `y`. None with an objective."""
    metrics: dict[str, Any]
    finite: Any
    """Whether the loss and the new state are free of NaN and infinity."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scheduled:
    """A schedule as a pytree. Its `numbers` are passed after the step, and are not compiled in."""

    function: Callable[..., Any] = field(metadata={"static": True})
    numbers: tuple[Any, ...] = ()

    def __call__(self, step: Array) -> Any:
        return self.function(step, *self.numbers)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Learner:
    """An optimizer and what it minimises. Make one with `mlpfit.core.learner`.

    It is a pytree whose leaves are the rate and the clipping norm, so neither is compiled in.
    """

    _lr: Any
    _clip_norm: Any
    _optimizer: Optimizer = field(metadata={"static": True})
    _objective: Supervised | Custom = field(metadata={"static": True})
    _precision: str = field(metadata={"static": True})
    _route: Route | None = field(default=None, metadata={"static": True})
    """Only a trainer's programs have one. A caller's own code may transform the step at will."""

    def init(self, model: Any, key: Array) -> State:
        """The state before the first update of a `Model`, or of a tree of models and arrays."""
        return start(self, model, jax.random.bits(key, (2,), jnp.uint32))

    def step(self, state: State, batch: Batch, context: Any = None) -> tuple[State, Info]:
        """Make one update. Values are not checked, so look at `info.finite`.

        `batch` has `"x"` and `"y"`, and may have `"action"` and `"sample_weight"`. For an
        objective it has any fields, and `context` is passed on.
        """
        if not isinstance(batch, Mapping):
            raise InputError(f"batch is {quote(batch)}, but must be a dict of arrays.")
        batch = {name: jnp.asarray(values) for name, values in batch.items()}
        rows = batch_length(batch)
        state, (tallies, residuals) = update(self, state, batch, rows, context)
        one_step = {name: tally[None, None] for name, tally in tallies.items()}
        figures = self._objective.figures(one_step, jnp.full((1, 1), rows, jnp.float32))
        metrics = {name: values[0] for name, values in figures.items() if name != "loss"}
        return state, Info(tallies["loss"], residuals, metrics, is_finite(state, tallies["loss"]))


def learner(
    *,
    optimizer: Optimizer = "adam",
    lr: float | Array | Schedule | None = None,
    loss: Loss = "mse",
    metrics: Sequence[Loss] = (),
    objective: Callable[..., Any] | None = None,
    clip_norm: float | Array | None = None,
    precision: str = "highest",
) -> Learner:
    """Make the pure pair `init` and `step`. The options are `Trainer`'s; numbers may be traced.

    >>> import mlpfit
    >>> sgd = learner(optimizer="sgd", lr=0.1)
    >>> state = sgd.init(mlpfit.init([2, 1], seed=0).to_flax(), jax.random.key(0))
    >>> state, info = jax.jit(sgd.step)(state, {"x": jnp.ones((4, 2)), "y": jnp.ones(4)})
    >>> int(state.step), bool(info.finite)
    (1, True)
    """
    optimizer, lr = parse_optimizer(optimizer, lr)
    minimised: Supervised | Custom = Supervised(
        hashable(loss) if callable(loss) else LOSSES.parse(loss, "loss"), parse_metrics(metrics)
    )
    if objective is not None:
        if minimised != Supervised("mean_squared_error", ()):
            raise InputError("objective replaces loss and metrics: have it return its metrics.")
        minimised = Custom(hashable(function(objective, "objective")))
    clip_norm = None if clip_norm is None else _number(clip_norm, "clip_norm", positive)
    precision = choice(precision, "precision", MATMUL_PRECISIONS)
    made = Learner(None, clip_norm, optimizer, minimised, precision)
    return made if lr is None else with_lr(made, lr)


def with_lr(learner: Learner, lr: Any) -> Learner:
    parse_optimizer(learner._optimizer, lr)
    if callable(lr):
        return replace(learner, _lr=lr if isinstance(lr, Scheduled) else Scheduled(hashable(lr)))
    return replace(learner, _lr=_number(lr, "lr", non_negative))


def lr_of(learner: Learner) -> Any:
    """The rate or schedule, as it was given."""
    lr = learner._lr
    return lr.function if isinstance(lr, Scheduled) and not lr.numbers else lr


def start(learner: Learner, models: Any, key_data: Array) -> State:
    models = jax.tree.map(_as_parameter, models)
    if not jax.tree.leaves(models):
        raise InputError(f"There is nothing to train in {quote(models)}.")
    step = jnp.zeros((), jnp.int32)
    params = layer_options.params_of(models)
    opt_state = _transformation(learner, step, params).init(params)
    return State(models, opt_state, step, key_data)


def update(
    learner: Learner, state: State, batch: Batch, rows: Any, context: Any
) -> tuple[State, Report]:
    """One step on the first `rows` rows of `batch`."""
    models = state.model
    computing = map_models(lambda model: replace(model, _precision=learner._precision), models)

    def loss_of(params: Any, route: Route | None) -> tuple[Array, Report]:
        trial = layer_options.with_params(computing, layer_options.stop_frozen(models, params))
        with jax.default_matmul_precision(MATMUL_PRECISIONS[learner._precision]), opened(route):
            tallies, residuals = learner._objective(trial, batch, context, _key(state), rows)
        loss = sum(layer_options.penalties(trial), tallies["loss"])
        return loss, Report(tallies | {"loss": loss}, residuals)

    def value_fn(params: Any) -> Array:
        """For line searches, which may take derivatives that the kernel does not have."""
        return loss_of(params, None)[0]

    params = layer_options.params_of(models)
    (loss, report), grads = jax.value_and_grad(loss_of, has_aux=True)(params, learner._route)
    if learner._clip_norm is not None:
        grads, _ = optax.clip_by_global_norm(learner._clip_norm).update(grads, optax.EmptyState())
    updates, opt_state = _transformation(learner, state.step, params).update(
        grads, state.opt_state, params, value=loss, grad=grads, value_fn=value_fn
    )
    apply_updates = _apply_flat if is_flat(learner, params) else optax.apply_updates
    params = apply_updates(params, layer_options.scale_updates(models, updates))
    models = layer_options.with_params(models, layer_options.constrain(models, params))
    return State(models, opt_state, optax.safe_increment(state.step), state.key), report


def is_flat(learner: Learner, weights: Any) -> bool:
    """Whether the kernel, the optimizer and the loop all treat these weights as one vector.

    Each cuts it into layers for the next to join again, and XLA drops both.
    """
    return learner._route is not None and optax.tree.size(weights) <= MAX_FLAT_WEIGHTS


def assess(learner: Learner, state: State, batch: Batch, rows: Any, context: Any) -> Report:
    """The figures of the model as it predicts: in float32, with no dropout and no penalties."""
    models = layer_options.without_dropout(state.model)
    with jax.default_matmul_precision("highest"), opened(learner._route):
        return learner._objective(models, batch, context, _key(state), rows)


def is_finite(state: State, losses: Array) -> Array:
    # An overflown moment would freeze its weight in silence, so the optimizer's arrays count too.
    # Its scalars do not: some start at infinity, such as a best loss so far.
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if jnp.ndim(leaf)]
    # They are joined as they will be for the next call, so XLA shares that work.
    arrays = [losses.ravel(), *pack(state.model).arrays, *pack(moments).arrays]
    floats = (array.ravel() for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact))
    return jnp.isfinite(sum(map(_tiny_sum, floats)))


def _apply_flat(params: Any, updates: Any) -> Any:
    updates = jax.tree.map(lambda w, update: jnp.broadcast_to(update, w.shape), params, updates)
    vector, cut = ravel_pytree(params)
    return cut(optax.apply_updates(vector, ravel_pytree(updates)[0]))


def _tiny_sum(vector: Array) -> Array:
    """Finite just if all elements are. It takes one kernel, and `isfinite(...).all()` four."""
    return jnp.dot(vector, jnp.full(len(vector), 2.0**-64, jnp.float32), precision="highest")


def _transformation(
    learner: Learner, step: Array, params: Any
) -> optax.GradientTransformationExtraArgs:
    lr = learner._lr(step) if isinstance(learner._lr, Scheduled) else learner._lr
    if lr is not None and np.shape(lr) != ():
        raise InputError(f"lr has shape {np.shape(lr)}, but must be a single number.")
    lr = None if lr is None else jnp.asarray(lr, jnp.float32)
    return build(learner._optimizer, lr, weights=optax.tree.size(params))


def _key(state: State) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)


def _number(value: Any, name: str, check: Check) -> Any:
    return value if isinstance(value, jax.core.Tracer) else check(value, name)


def _as_parameter(leaf: Any) -> Array:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise InputError(
            f"Found {quote(leaf)}, but the core trains models and arrays. Use net.to_flax()."
        )
    return jnp.array(leaf, jnp.float32)
