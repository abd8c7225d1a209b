"""The update step. Every way of training in this library compiles this one function.

A tree has one optimizer state, or one for each part if its rule `is_divided`. Both cases take the
same way here, with all but the targets as a single part that is called None.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray, UInt32

from mlpfit.base.errors import InputError, quote
from mlpfit.base.exporting import exported_from
from mlpfit.base.functions import blaming
from mlpfit.base.types import PyTree
from mlpfit.core import layer_options, optimizer_kinds, optimizers, parts
from mlpfit.core.joining import MAX_FLAT_WEIGHTS
from mlpfit.core.leaves import map_leaves
from mlpfit.core.model import (
    has_models_to_join,
    is_model,
    joining_for,
    pack_models,
    with_dropout,
    with_precision,
    with_scaling_of,
)
from mlpfit.core.objectives import Assessment, Batch, Objective, RowCount, StepStats, Tallies
from mlpfit.core.optimizer_kinds import Iterate
from mlpfit.core.optimizers import Scheduled, build, check_follows_rate
from mlpfit.core.packing import pack
from mlpfit.core.route import Route, opened
from mlpfit.core.rule import UpdateRule, of_part
from mlpfit.core.settings import MATMUL_PRECISIONS
from mlpfit.core.units import RAW, InUnits, TreeUnits
from mlpfit.net.polyak import between

Result = TypeVar("Result")
Parts = dict[str | None, PyTree]
"""Something of each part, or of all that is trained under None."""


@exported_from("mlpfit.core")
class State(NamedTuple):
    """All that one update hands to the next."""

    model: PyTree
    """A `Model`, or the tree of models and arrays that was given."""
    opt_state: PyTree
    """The optimizer's state."""
    step: Int32[Array, ""]
    """The number of updates made."""
    key: UInt32[Array, " 2"]
    """Key data, into which `step` is folded for dropout and for an objective's `key`."""


def start(
    rule: UpdateRule, models: PyTree, key_data: UInt32[Array, " 2"], units: TreeUnits = RAW
) -> State:
    """The state before the first update. `units` are those of the tree with its targets."""
    models = _as_arrays(rule, parts.with_targets(models, rule.targets))
    if not jax.tree.leaves(models):
        raise InputError(f"There is nothing to train in {quote(models)}.")
    rule.check_parts(models)
    for followed in rule.targets:
        parts.check_can_follow(followed, models)
    step = jnp.zeros((), jnp.int32)
    opt_states: Parts = {}
    is_joined = _joins_models(rule, models)
    for name, own_units in _units_by_part(rule, models, units).items():
        own = _split(rule, models)[name]
        raw = layer_options.params_of(own)
        params = own_units.standardize(own, raw)
        with _optimizing(rule):
            opt_state = _transformation(rule, name, step, own, is_joined).init(params)
        optimizer_kinds.check_can_train(opt_state)
        if optimizer_kinds.has_own_iterate(opt_state):
            layer_options.check_leave_updates_alone(own)
            opt_state = Iterate(raw, opt_state)
        opt_states[name] = InUnits(own_units, opt_state).as_opt_state()
    if rule.schedules:
        check_rate_can_change(rule, models)
    return State(models, _joined(opt_states), step, key_data)


def update(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> tuple[State, StepStats]:
    """One step on the first `rows` rows of `batch`."""
    data = _Data(batch, rows, with_precision(context, rule.precision))
    if rule.objective.by_part:
        each = {}
        for turn, (name, objective) in enumerate(rule.objective.by_part.items()):
            key = parts.key_for(_key(state), turn)
            state, each[name] = _take_turn(rule, state, objective, [name], data, key)
        stats = parts.joint_stats(each)
    else:
        names = _trained(rule, state.model)
        state, stats = _take_turn(rule, state, rule.objective, names, data, _key(state))
    return _move_targets(rule, state)._replace(step=optax.safe_increment(state.step)), stats


def in_units(rule: UpdateRule, state: State, units: TreeUnits) -> State:
    """The state, with its optimizer going on in other units."""
    old = _split_opt_state(rule, state.opt_state)
    new = {
        name: InUnits(own, InUnits.of(old[name]).state).as_opt_state()
        for name, own in _units_by_part(rule, state.model, units).items()
    }
    return state._replace(opt_state=_joined(new))


def with_evaluation_weights(rule: UpdateRule, state: State) -> State:
    """The state, with the models that go with each `Iterate` of its optimizer."""
    models = dict(_split(rule, state.model))
    for name, opt_state in _split_opt_state(rule, state.opt_state).items():
        models[name], _ = _Trainee.of(models[name], opt_state).settled(rule, is_joined=False)
    return state._replace(model=_joined(models))


def following_edits(rule: UpdateRule, state: State) -> State:
    """For a caller's own state, whose models they may have changed without its `Iterate`s."""
    if not optimizer_kinds.has_iterates(state.opt_state):
        return state
    unedited = with_evaluation_weights(rule, state).model
    before, after = (start(rule, models, state.key).opt_state for models in (unedited, state.model))
    opt_state = optimizer_kinds.with_weights_moved(state.opt_state, before, after)
    return state._replace(opt_state=opt_state)


def assess(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> StepStats:
    """The figures of the model as it predicts: in float32, with no dropout and no penalties."""
    models, context = layer_options.without_dropout((state.model, context))
    is_joined = _joins_models(rule, models)
    with jax.default_matmul_precision("highest"), opened(rule.route, joins_weights=is_joined):
        _, stats = rule.objective(models, batch, context, _key(state), rows)
    return stats


def check_rate_can_change(rule: UpdateRule, models: PyTree) -> None:
    with _optimizing(rule):
        for name in _trained(rule, models):
            params = layer_options.params_of(_split(rule, models)[name])
            check_follows_rate(rule.optimizer, params, rule.arguments)


def searches_line(rule: UpdateRule, models: PyTree) -> bool:
    """Whether the rule's optimizer needs all the rows in each batch."""
    first = _split(rule, models)[_trained(rule, models)[0]]
    with jax.numpy_rank_promotion("allow"):
        return optimizers.searches_line(rule.optimizer, layer_options.params_of(first))


def is_flat(rule: UpdateRule, weights: PyTree) -> bool:
    """Whether the kernel, the optimizer and the loop all treat these weights as one vector.

    Each cuts it into layers for the next to join again, and XLA drops both.
    """
    is_small = optax.tree.size(weights) <= MAX_FLAT_WEIGHTS
    return (rule.stays_flat and is_small) or _joins_models(rule, weights)


def _joins_models(rule: UpdateRule, tree: PyTree) -> bool:
    # A caller's `State` with one optimizer keeps the layout that it may have been stored in.
    return (rule.is_trainers or bool(rule.parts_named)) and has_models_to_join(tree)


def is_finite(state: State, losses: Float[Array, "*steps"]) -> Bool[Array, ""]:
    # An overflown moment would freeze its weight in silence, so the optimizer's arrays count too.
    # Its scalars do not: some start at infinity, such as a best loss so far.
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if jnp.ndim(leaf)]
    # They are joined as they will be for the next call, so XLA shares that work.
    arrays = [losses.ravel(), *pack_models(state.model).arrays, *pack(moments).arrays]
    floats = (array.ravel() for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact))
    return jnp.isfinite(sum(map(_tiny_sum, floats)))


def _multiplying(rule: UpdateRule) -> AbstractContextManager[None]:
    return jax.default_matmul_precision(MATMUL_PRECISIONS[rule.precision])


@contextmanager
def _optimizing(rule: UpdateRule) -> Iterator[None]:
    """A block that runs the optimizer's own code."""
    with _multiplying(rule), jax.numpy_rank_promotion("allow"), blaming("optimizer"):
        yield


def _tiny_sum(vector: Array) -> Array:
    """Finite just if all elements are. It takes one kernel, and `isfinite(...).all()` four."""
    if len(vector) > 4 * MAX_FLAT_WEIGHTS:  # XLA would write a constant vector out in full.
        return (vector - vector).sum(dtype=jnp.float32)
    return jnp.dot(vector, jnp.full(len(vector), 2.0**-64, jnp.float32), precision="highest")


class _Data(NamedTuple):
    """What an update is made on."""

    batch: Batch
    rows: RowCount
    context: PyTree


@dataclass(frozen=True)
class _Trainee:
    """The models and arrays that one optimizer state trains."""

    models: PyTree
    units: TreeUnits
    opt_state: PyTree
    is_iterate: bool
    """Whether the models have the weights of an `Iterate`, and not those to use."""

    @classmethod
    def of(cls, models: PyTree, opt_state: PyTree) -> "_Trainee":
        units, own = InUnits.of(opt_state)
        if not isinstance(own, Iterate):
            return cls(models, units, own, is_iterate=False)
        models = layer_options.with_params(models, own.weights)
        return cls(models, units, own.state, is_iterate=True)

    def settled(self, rule: UpdateRule, is_joined: bool) -> tuple[PyTree, PyTree]:
        """The models to use and the optimizer's state, as a `State` holds them."""
        models, opt_state = self.models, self.opt_state
        if self.is_iterate:
            standard = self.standard()
            with _optimizing(rule):
                wanted = optimizer_kinds.evaluation_weights(opt_state, standard)
            # As an update, so that frozen layers stay as they are, and any units apply.
            models = self.updated(rule, optax.tree.sub(wanted, standard), is_joined)
            opt_state = Iterate(self.raw, opt_state)
        return models, InUnits(self.units, opt_state).as_opt_state()

    @cached_property
    def raw(self) -> PyTree:
        return layer_options.params_of(self.models)

    def standard(self) -> PyTree:
        """The weights as the optimizer sees them."""
        return self.units.standardize(self.models, self.raw)

    def tried(self, standard: PyTree, trial: PyTree) -> tuple[PyTree, list[Array]]:
        """The models with a `trial` in place of their `standard` weights, and its penalties."""
        trial = layer_options.stop_frozen(self.models, trial)
        moved = self.units.moved(self.models, self.raw, standard, trial)
        penalties = layer_options.penalties(layer_options.with_params(self.models, trial))
        return layer_options.with_params(self.models, moved), penalties

    def updated(self, rule: UpdateRule, updates: PyTree, is_joined: bool) -> PyTree:
        models, units = self.models, self.units
        with _optimizing(rule):
            updates = units.stretch(models, layer_options.scale_updates(models, updates))
            if is_joined or is_flat(rule, self.raw):
                updates = jax.tree.map(lambda w, u: jnp.broadcast_to(u, w.shape), self.raw, updates)
                raw = joining_for(models).map(optax.apply_updates, self.raw, updates)
            else:
                raw = optax.apply_updates(self.raw, updates)
        raw = units.recentre(models, layer_options.constrain(models, raw))
        return layer_options.with_params(models, raw)


def _take_turn(
    rule: UpdateRule,
    state: State,
    objective: Objective,
    names: Sequence[str | None],
    data: _Data,
    key: PRNGKeyArray,
) -> tuple[State, StepStats]:
    """Move the named parts down the gradient of one objective."""
    models, opt_states = _split(rule, state.model), _split_opt_state(rule, state.opt_state)
    trainees = {name: _Trainee.of(models[name], opt_states[name]) for name in names}
    params = {name: trainee.standard() for name, trainee in trainees.items()}
    is_joined = _joins_models(rule, state.model)
    deviation = trainees[None].units.deviation if objective.has_one_net else None

    def loss_of(trials: Parts, route: Route | None) -> Assessment:
        tried, penalties = dict(models), []
        for name, trainee in trainees.items():
            tried[name], own_penalties = trainee.tried(params[name], trials[name])
            penalties += own_penalties
        tree = with_precision(_joined(tried), rule.precision)
        if rule.dropout:
            tree = with_dropout(tree, rule.dropout)
        with opened(route, joins_weights=is_joined):
            loss, stats = objective(tree, data.batch, data.context, key, data.rows, deviation)
        tallies = {**stats.tallies, "loss": sum(penalties, start=stats.tallies["loss"])}
        return sum(penalties, start=loss), stats._replace(tallies=tallies)

    def with_gradient() -> tuple[Assessment, Parts]:
        return jax.value_and_grad(loss_of, has_aux=True)(params, rule.route)

    def without_gradient() -> tuple[Assessment, Parts]:
        return loss_of(params, rule.route), optax.tree.zeros_like(params)

    def descend(name: str | None) -> tuple[PyTree, PyTree]:
        def value_fn(trial: PyTree) -> Float[Array, ""]:
            """For line searches, which may take derivatives that the kernel does not have."""
            return loss_of(params | {name: trial}, None)[0]

        def grad_fn(trial: PyTree, _: int) -> PyTree:
            return _clipped(rule, {name: jax.grad(value_fn)(trial)})[name]

        trainee, grad = trainees[name], clipped[name]
        extras = {"value": loss, "grad": grad, "value_fn": value_fn, "grad_fn": grad_fn}
        with _optimizing(rule):
            optimizer = _transformation(rule, name, state.step, trainee.models, is_joined)
            updates, opt_state = optimizer.update(grad, trainee.opt_state, params[name], **extras)
        moved = trainee.updated(rule, updates, is_joined)
        return replace(trainee, models=moved, opt_state=opt_state).settled(rule, is_joined)

    # A part that sits an update out still reports its loss, and its gradient's norm if asked to.
    may_skip_gradient = len(names) == 1 and "grad_norm" not in rule.logged
    is_needed = _is_due(rule, names[0], state.step) if may_skip_gradient else None
    with _multiplying(rule), blaming("Taking the gradient of the loss or objective"):
        (loss, stats), grads = _when(is_needed, with_gradient, without_gradient)
    clipped = _clipped(rule, grads)
    new_models, new_opt_states = dict(models), dict(opt_states)
    for name in names:
        new_models[name], new_opt_states[name] = _when(
            _is_due(rule, name, state.step),
            partial(descend, name),
            partial(tuple, [models[name], opt_states[name]]),
        )
    state = state._replace(model=_joined(new_models), opt_state=_joined(new_opt_states))
    return state, stats._replace(tallies=_with_logged(rule, stats.tallies, grads, state.step))


def _move_targets(rule: UpdateRule, state: State) -> State:
    is_joined = _joins_models(rule, state.model)

    def moved(target: PyTree, online: PyTree, tau: Array) -> PyTree:
        old, new = layer_options.params_of((target, online))
        mapped = joining_for(target).map if is_joined else jax.tree.map
        return layer_options.with_params(target, mapped(partial(between, tau=tau), old, new))

    for name, tau in rule.targets.items():
        tree, target = state.model, parts.target_of(name)
        tree = tree | {target: _scaling_like(tree[target], tree[name])}
        new = _when(
            _is_due(rule, target, state.step),
            partial(moved, tree[target], tree[name], jnp.asarray(tau, jnp.float32)),
            partial(tree.get, target),
        )
        state = state._replace(model=tree | {target: new})
    return state


def _scaling_like(target: PyTree, online: PyTree) -> PyTree:
    def follow(ours: PyTree, theirs: PyTree) -> PyTree:
        return with_scaling_of(ours, theirs) if is_model(ours) else ours

    return jax.tree.map(follow, target, online, is_leaf=is_model)


def _clipped(rule: UpdateRule, grads: Parts) -> Parts:
    """One norm is for the whole gradient of an objective, and a dict of them for each part's."""

    def clip(tree: PyTree, norm: Array | None) -> PyTree:
        if norm is None:
            return tree
        return optax.clip_by_global_norm(norm).update(tree, optax.EmptyState())[0]

    if isinstance(rule.clip_norm, dict):
        return {name: clip(own, of_part(rule.clip_norm, name)) for name, own in grads.items()}
    return clip(grads, of_part(rule.clip_norm, None))


def _with_logged(rule: UpdateRule, tallies: Tallies, grads: Parts, step: Array) -> Tallies:
    logged = {}
    if "grad_norm" in rule.logged:
        whole: Parts = {} if rule.objective.by_part else {None: grads}
        for name, own in (grads | whole).items():
            logged[parts.figure_of(name, "grad_norm")] = jnp.asarray(
                optax.tree.norm(own), jnp.float32
            )
    if "lr" in rule.logged:
        logged |= {parts.figure_of(name, "lr"): _rate(rule, name, step) for name in grads}
    for name in logged.keys() & tallies.keys():
        raise InputError(f"A metric is called {quote(name)}, as is a figure of the update.")
    return tallies | logged


def _is_due(rule: UpdateRule, name: str | None, step: Array) -> Bool[Array, ""] | None:
    """Whether a part moves in this update. None if it does in every one."""
    period = 1 if name is None else dict(rule.every).get(name, 1)
    return None if period == 1 else step % period == period - 1


def _when(
    condition: Array | None, then: Callable[[], Result], otherwise: Callable[[], Result]
) -> Result:
    return then() if condition is None else jax.lax.cond(condition, then, otherwise)


def _trained(rule: UpdateRule, tree: PyTree) -> Sequence[str | None]:
    return rule.trained_parts(tree) or [None]


def _split(rule: UpdateRule, tree: PyTree) -> Parts:
    if rule.is_divided:
        return tree
    if not rule.targets:
        return {None: tree}
    targets: Parts = {name: tree[name] for name in rule.target_names}
    return {None: {name: part for name, part in tree.items() if name not in targets}, **targets}


def _joined(split: Parts) -> PyTree:
    if split.keys() == {None}:
        return split[None]
    return split.get(None, {}) | {name: part for name, part in split.items() if name is not None}


def _split_opt_state(rule: UpdateRule, opt_state: PyTree) -> Parts:
    if rule.is_divided and not isinstance(opt_state, dict):
        raise InputError("state has one optimizer state, but this learner has one for each part.")
    return opt_state if rule.is_divided else {None: opt_state}


def _units_by_part(rule: UpdateRule, tree: PyTree, units: TreeUnits) -> dict[str | None, TreeUnits]:
    if rule.is_divided:
        return {name: units.of_parts(tree, [name]) for name in rule.trained_parts(tree)}
    return {None: units.of_parts(tree, _split(rule, tree)[None]) if rule.targets else units}


def _rate(rule: UpdateRule, name: str | None, step: Int32[Array, ""]) -> Float[Array, ""]:
    given = of_part(rule.lr, name)
    with blaming("The schedule that was given as lr"):
        lr = jnp.asarray(given(step) if isinstance(given, Scheduled) else given, jnp.float32)
    if lr.shape != ():
        raise InputError(f"lr has shape {lr.shape}, but must be a single number.")
    return lr


def _transformation(
    rule: UpdateRule, name: str | None, step: Int32[Array, ""], models: PyTree, is_joined: bool
) -> optax.GradientTransformationExtraArgs:
    lr = None if rule.lr is None else _rate(rule, name, step)
    size = optax.tree.size(layer_options.params_of(models))
    is_worth_joining = size > 0 and (is_joined or size <= MAX_FLAT_WEIGHTS)
    joining = joining_for(models) if is_worth_joining else None
    return build(rule.optimizer, lr, joining, rule.arguments)


def _key(state: State) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)


def _as_arrays(rule: UpdateRule, models: PyTree) -> PyTree:
    def convert(leaf: object, place: str, is_trained: bool) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(
                f"Found {quote(leaf)}, but the core trains models and arrays. Use net.to_flax()."
            )
        return jnp.array(leaf, jnp.float32 if is_trained or type(leaf) is float else None)

    return map_leaves(convert, models, "model", rule.still_parts(models))
